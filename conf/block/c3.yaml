_target_: nadirlab.blocks.C3
