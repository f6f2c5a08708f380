_target_: nadirlab.blocks.SimAM
_partial_: true
regulariser: 0.0001
