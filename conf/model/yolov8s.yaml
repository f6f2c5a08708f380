_target_: nadirlab.models.YoloV8
widths: [32, 64, 128, 256, 512]
depths: [1, 2, 2, 1]
neck_depth: 1
