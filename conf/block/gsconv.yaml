_target_: nadirlab.blocks.GSConvBlock
