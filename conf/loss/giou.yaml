_target_: nadirlab.losses.giou
