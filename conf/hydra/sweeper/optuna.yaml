# Tunes each row on scenes held out from the training split. See docs/tuning.md.
defaults:
  - sampler: tpe

n_trials: 20 # for each row
n_jobs: 2 # a row's trials in each round, after the sampler's random ones
metric: map # or map50
direction: maximize
params: {} # KEY: EXPRESSION, as on the command line
