# For short schedules: collages of patches around objects, and Muon. docs/configuration.md describes each key.
optimizer: muon
lr: ${oc.select:model.training.muon_lr,0.008}
hold: 0.5
final_lr: 0.02
momentum: 0.9
weight_decay: 0.05
nominal_batch: 0
warmup_epochs: 0
warmup_steps: 30
warmup_momentum: null
warmup_bias_lr: 0
clip: 10
average_decay: 0.98
average_ramp: 200
norm_batches: 8
refit_anchors: false
select: last
patience: 0
nms_iou: 0.6

crop: ${oc.select:model.training.crop,null}
crop_on_object: 0.8
collage: 1
rarity: 0.5
mosaic: 0
mixup: 0
whole_share: 0
scale: 0.3
translate: 0.1
min_side: 0.5
hsv: [0.015, 0.4, 0.3]
flip_x: 0.5
flip_y: 0.5
transpose: 0.5
rotation: 0
no_flip_share: "${by_task:{detect: 0, obb: 0.3}}"
albumentations: {}
