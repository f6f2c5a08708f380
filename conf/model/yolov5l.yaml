_target_: nadirlab.models.YoloV5
widths: [64, 128, 256, 512, 1024]
depths: [3, 6, 9, 3]
neck_depth: 3
