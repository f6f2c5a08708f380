_target_: nadirlab.models.YoloV7
