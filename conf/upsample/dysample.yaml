_target_: nadirlab.blocks.DySample
groups: 4
