defaults:
  - none
  - _self_

fusion:
  _target_: nadirlab.blocks.AdaptiveConcat
skip_levels: [p4]
