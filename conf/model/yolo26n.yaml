_target_: nadirlab.models.Yolo26
widths: [16, 32, 64, 128, 256]
depths: [1, 1, 1, 1]
neck_depth: 1
all_c3k: false
nms: true # false: predict with the one-to-one head, without NMS
