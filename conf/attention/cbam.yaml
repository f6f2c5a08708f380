_target_: nadirlab.blocks.CBAM
_partial_: true
reduction: 16
kernel: 7
