_target_: nadirlab.losses.nwd
scale: 12.8 # input pixels; about the mean object size
