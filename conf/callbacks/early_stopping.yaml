# `patience` counts validations; see val_interval.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/map
  mode: max
  patience: 3
  min_delta: 0.0
