_target_: nadirlab.blocks.BilinearUpsample
