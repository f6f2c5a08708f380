"""Weight initialization, and import from checkpoints."""
