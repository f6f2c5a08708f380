_target_: nadirlab.models.YoloV8
widths: [64, 128, 256, 512, 512]
depths: [3, 6, 6, 3]
neck_depth: 3
