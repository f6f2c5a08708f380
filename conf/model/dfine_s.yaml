_target_: nadirlab.models.DFine
width: 256
levels: [p3, p4, p5]
points: [3, 6, 3]
encoder_expansion: 0.5
encoder_depth: 1
queries: 300 # the most objects that it finds in one image or tile
pretrained: null # a directory, or a model to download from huggingface.co, such as ustc-community/dfine-small-coco
# Read by the recipes.
training:
  muon_lr: 0.002
  sgd_lr: 0.0003
  crop: 0 # its boxes are fractions of the image, so on crops it would learn the wrong object sizes
