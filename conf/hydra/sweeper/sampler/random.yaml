_target_: optuna.samplers.RandomSampler
seed: 0
