_target_: nadirlab.blocks.CoordinateAttention
_partial_: true
reduction: 32
