_target_: nadirlab.losses.diou
