_target_: nadirlab.blocks.SPPCSPC
