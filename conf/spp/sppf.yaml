_target_: nadirlab.blocks.SPP
