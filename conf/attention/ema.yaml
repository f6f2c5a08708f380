_target_: nadirlab.blocks.EMA
_partial_: true
groups: 32
