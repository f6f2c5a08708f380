# Nearest-neighbor interpolation.
