_target_: nadirlab.models.YoloV9Compact
widths: [64, 128, 256, 512, 512]
depths: [1, 1, 1, 1]
neck_depth: 1
