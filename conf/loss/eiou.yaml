_target_: nadirlab.losses.eiou
