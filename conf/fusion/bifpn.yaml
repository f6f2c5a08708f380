_target_: nadirlab.blocks.BiFPNFusion
skip: true
