_target_: nadirlab.models.YoloV8
widths: [48, 96, 192, 384, 576]
depths: [2, 4, 4, 2]
neck_depth: 2
