_target_: nadirlab.losses.shape_iou
scale: 1
theta: 4
