# @package _global_
# Axis-aligned boxes (HBB).
task: detect
