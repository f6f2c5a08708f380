_target_: nadirlab.blocks.PConvBlock
divisor: 4 # the 3×3 covers 1/divisor of the channels
