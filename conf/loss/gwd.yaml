_target_: nadirlab.losses.gwd
