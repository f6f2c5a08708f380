_target_: nadirlab.losses.mpdiou
