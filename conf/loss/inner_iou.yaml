_target_: nadirlab.losses.inner_iou
ratio: 0.7 # above 1 favors pairs that barely overlap, such as tiny boxes
base: ciou
