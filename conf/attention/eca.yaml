_target_: nadirlab.blocks.ECA
_partial_: true
gamma: 2
offset: 1
