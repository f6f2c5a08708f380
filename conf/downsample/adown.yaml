_target_: nadirlab.blocks.ADown
