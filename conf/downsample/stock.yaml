# The family's downsamplers.
