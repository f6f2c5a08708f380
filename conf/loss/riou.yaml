_target_: nadirlab.losses.riou
