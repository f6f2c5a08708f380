# @package _global_
# Oriented boxes (OBB).
defaults:
  - override /loss: probiou

task: obb
