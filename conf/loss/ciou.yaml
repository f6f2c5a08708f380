_target_: nadirlab.losses.ciou
