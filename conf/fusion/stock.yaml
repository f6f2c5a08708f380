# Concatenation.
