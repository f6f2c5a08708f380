_target_: nadirlab.models.YoloV3Tiny
