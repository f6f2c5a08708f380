_target_: nadirlab.blocks.LSKBlock
mlp_ratio: 4
