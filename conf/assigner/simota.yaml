_target_: nadirlab.losses.SimOta
top_k: 10
radius: 2.5 # strides from a box's center, in an anchor-free head
iou_weight: 3
