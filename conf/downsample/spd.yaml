_target_: nadirlab.blocks.SPDConv
