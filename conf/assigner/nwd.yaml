_target_: nadirlab.losses.NwdRanking
top_k: 2
prior_scale: 4 # strides; the side of a cell's prior in an anchor-free head
scale: 12.8 # input pixels; about the mean object size
