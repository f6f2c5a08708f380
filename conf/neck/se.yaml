defaults:
  - none
  - /attention@attention: se
