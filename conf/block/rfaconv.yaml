_target_: nadirlab.blocks.RFAConvBlock
residual: true
