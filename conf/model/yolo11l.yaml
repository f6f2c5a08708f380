_target_: nadirlab.models.Yolo11
widths: [64, 128, 256, 512, 512]
depths: [2, 2, 2, 2]
neck_depth: 2
all_c3k: true
