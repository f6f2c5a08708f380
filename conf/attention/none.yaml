# No attention after the backbone.
