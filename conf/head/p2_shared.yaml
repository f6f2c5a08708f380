defaults:
  - shared
  - _self_

levels: [p2, p3, p4, p5]
