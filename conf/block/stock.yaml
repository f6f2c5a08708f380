# The family's blocks.
