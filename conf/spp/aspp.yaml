_target_: nadirlab.blocks.ASPP
rates: [3, 6, 9] # DeepLabv3's 6, 12 and 18 are for stride 16
