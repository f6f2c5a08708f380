# Ultralytics' defaults for a run of under 10,000 steps. Its learning rate is 0.01 / (4 + classes); here, 4 classes.
defaults:
  - yolov5
  - _self_

optimizer: adamw
lr: 0.00125
momentum: 0.9
warmup_momentum: null
warmup_bias_lr: 0
refit_anchors: false
select: last
patience: 0
nms_iou: 0.7
whole_share: 0.2 # 10 of 50 epochs
