_target_: nadirlab.losses.siou
theta: 4
