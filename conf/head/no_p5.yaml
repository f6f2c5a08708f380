defaults:
  - p3
  - _self_

levels: [p3, p4]
