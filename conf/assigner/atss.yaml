_target_: nadirlab.losses.Atss
top_k: 9 # at each level
prior_scale: 8 # strides; the side of a cell's prior in an anchor-free head
