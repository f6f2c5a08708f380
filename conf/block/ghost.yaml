_target_: nadirlab.blocks.GhostBlock
kernel: 5 # of the depthwise convolution
