_target_: nadirlab.losses.kfiou
