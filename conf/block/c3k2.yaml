_target_: nadirlab.blocks.C3k2
c3k: false
expansion: 0.5
