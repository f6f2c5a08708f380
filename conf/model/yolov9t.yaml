_target_: nadirlab.models.YoloV9
widths: [16, 32, 64, 96, 128]
depths: [0, 3, 3, 3]
neck_depth: 3
