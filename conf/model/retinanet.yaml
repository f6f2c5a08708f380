_target_: nadirlab.models.RetinaNet
# Read by the recipes.
training:
  muon_lr: 0.001
  sgd_lr: 0.0003
