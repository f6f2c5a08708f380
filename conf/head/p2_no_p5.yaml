defaults:
  - p3
  - _self_

levels: [p2, p3, p4]
