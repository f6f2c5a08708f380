_target_: nadirlab.blocks.GelanBlock
