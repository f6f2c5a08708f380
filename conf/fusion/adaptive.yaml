_target_: nadirlab.blocks.AdaptiveConcat
