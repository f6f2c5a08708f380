defaults:
  - p3
  - _self_

shared: true
