defaults:
  - p3
  - _self_

tower:
  _target_: nadirlab.blocks.DyHead
  width: null # half of P3's channel count
  depth: 2
