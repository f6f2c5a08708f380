# The control that the improved YOLOv9 paper lacks. Its P2 row also halves the head width; `p2` here only adds P2.
base:
  model: yolov9c
  backbone: c3
  data: simd
  recipe: yolov9
  protocol: yolo
  epochs: 300
  imgsz: 640
  batch: 4
  data.split: test
  head.keep_tiny: false
rows:
  baseline: {}
  p2: {head: p2}
  p2_narrow: {head: p2, head.width_from: finest}
names:
  p2: + P2 head
  p2_narrow: + Narrow P2 head
