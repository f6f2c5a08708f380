# The family's PAN with nothing added.
skip_levels: []
wide: false
