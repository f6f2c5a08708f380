_target_: nadirlab.models.YoloV5
widths: [48, 96, 192, 384, 768]
depths: [2, 4, 6, 2]
neck_depth: 2
