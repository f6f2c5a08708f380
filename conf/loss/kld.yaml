_target_: nadirlab.losses.kld
