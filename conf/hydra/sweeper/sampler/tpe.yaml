_target_: optuna.samplers.TPESampler
seed: 0
n_startup_trials: 10 # these are random
