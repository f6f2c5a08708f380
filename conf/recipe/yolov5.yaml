# SED-YOLO's training settings. Those that the paper omits are YOLOv5's defaults.
optimizer: sgd
lr: ${oc.select:model.training.sgd_lr,0.01}
final_lr: 0.01
momentum: 0.937
weight_decay: 0.0005
nominal_batch: 64
warmup_epochs: 3
warmup_steps: 100
warmup_momentum: 0.8
warmup_bias_lr: 10
clip: 10
average_decay: 0.9999
average_ramp: 2000
norm_batches: 0
refit_anchors: true
select: best
patience: 100
nms_iou: 0.6

crop: 0
crop_on_object: 0
mosaic: 1
mixup: 0
whole_share: 0
scale: 0.5
translate: 0.1
min_side: 2
hsv: [0.015, 0.7, 0.4]
flip_x: 0.5
flip_y: 0
rotation: 0
no_flip_share: 0
albumentations:
  Blur: {p: 0.01}
  MedianBlur: {p: 0.01}
  ToGray: {p: 0.01}
  CLAHE: {p: 0.01}
