# The ablation of the improved YOLOv9 on SIMD. Each row adds one change to the row above.
base:
  model: yolov9c
  data: simd
  recipe: yolov9
  protocol: yolo
  epochs: 300
  imgsz: 640
  batch: 4
  data.split: test # assumed: the paper's 4,000 / 1,000 images match train + val / test
  head.width_from: finest
  head.keep_tiny: false
rows:
  baseline: {}
  c3: {backbone: c3}
  p2: {backbone: c3, head: p2}
  giou: {backbone: c3, head: p2, loss: giou}
  se: {backbone: c3, head: p2, loss: giou, neck: se}
names:
  c3: + C3
  p2: + C3 + P2
  giou: + C3 + P2 + GIoU
  se: Improved YOLOv9
paper:
  title: Improved YOLOv9-based remote sensing image detection method (doi 10.1038/s41598-025-28528-y)
  images: [4000, 1000]
  pretrained: false # not stated; upstream's default
  reported: # from the paper's text: metrics in %, parameters in millions, complexity of the training graph
    baseline: {precision: 83.9, recall: 83.0, map50: 85.7, map: 70.8, params: 50.73, gflops: 236.8, fps: 58.4}
    c3: {map50: 86.1, params: 49.84, gflops: 263.0, fps: 97.0}
    p2: {precision: 82.9, recall: 82.4, map50: 86.2, map: 70.9, params: 39.93}
    giou: {precision: 81.6, recall: 83.5, params: 39.93, fps: 85.4}
    se: {precision: 81.5, recall: 84.1, map50: 86.6, map: 71.5, params: 39.97, gflops: 304.0, fps: 84.0}
