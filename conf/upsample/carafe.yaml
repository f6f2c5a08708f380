_target_: nadirlab.blocks.CARAFE
kernel: 5
encoder_kernel: 3
hidden: 64
