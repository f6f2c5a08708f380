_target_: nadirlab.blocks.SE
_partial_: true
reduction: 16
