# No callbacks besides the built-in ones.
