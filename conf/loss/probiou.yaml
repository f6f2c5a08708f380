_target_: nadirlab.losses.probiou
added_variance: 0.01 # cells², on each axis
