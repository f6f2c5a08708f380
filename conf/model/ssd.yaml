_target_: nadirlab.models.SSD
# Read by the recipes.
training:
  muon_lr: 0.001
  sgd_lr: 0.0003
  crop: 0 # its default boxes scale with the image, so on crops it would learn the wrong object sizes
