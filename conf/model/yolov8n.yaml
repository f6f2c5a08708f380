_target_: nadirlab.models.YoloV8
widths: [16, 32, 64, 128, 256]
depths: [1, 2, 2, 1]
neck_depth: 1
