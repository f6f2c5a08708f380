_target_: nadirlab.losses.TaskAligned
top_k: 10
alpha: 0.5 # the exponent of the class score
beta: 6 # the exponent of the IoU
