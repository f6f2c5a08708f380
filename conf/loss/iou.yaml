_target_: nadirlab.losses.iou
