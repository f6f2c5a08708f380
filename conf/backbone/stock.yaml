# The model's standard backbone.
