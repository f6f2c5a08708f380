_target_: nadirlab.blocks.ASFF
hidden: 16
parts: [head]
