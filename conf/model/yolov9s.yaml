_target_: nadirlab.models.YoloV9
widths: [32, 64, 128, 192, 256]
depths: [0, 3, 3, 3]
neck_depth: 3
