_target_: nadirlab.blocks.Conv
kernel: 3
stride: 2
