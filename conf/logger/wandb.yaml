# Its settings are the top-level wandb keys.
wandb: {}
