_target_: nadirlab.models.Yolo11
widths: [16, 32, 64, 128, 256]
depths: [1, 1, 1, 1]
neck_depth: 1
all_c3k: false
