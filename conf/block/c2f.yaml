_target_: nadirlab.blocks.C2f
residual: true
