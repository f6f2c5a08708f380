defaults:
  - adaptive
  - /attention@attention: se
