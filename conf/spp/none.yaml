_target_: nadirlab.blocks.Conv
kernel: 1
