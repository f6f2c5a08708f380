_target_: nadirlab.losses.WiseIoU
alpha: 1.9
delta: 3
momentum: 0.01
