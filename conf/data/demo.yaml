# @package _global_
# Synthetic scenes, with a size and a schedule that suit a laptop.
data:
  name: demo
  classes: [car, truck, boat, ship, light plane, airliner]
imgsz: 256
epochs: 6
