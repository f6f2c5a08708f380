# The comparison detectors of the SED-YOLO paper, except four models from other papers.
base:
  data: dota
  # Assumed: the paper gives only its tile counts, and appears to evaluate on tiles.
  data.tile: 1024
  data.overlap: 200
  data.score: tiles
  recipe: yolov5
  protocol: yolo
  epochs: 350
  imgsz: 640
  batch: 16
rows:
  yolov3_tiny: {model: yolov3_tiny, head.keep_tiny: false}
  retinanet: {model: retinanet}
  baseline: {model: yolov5s, head.keep_tiny: false}
  full:
    model: yolov5s
    backbone: sac
    attention: ema
    neck: adaptive
    head: p2_dyhead
    neck.wide: true
    head.objectness_from: position
    head.keep_tiny: false
names:
  yolov3_tiny: YOLOv3-tiny
  retinanet: RetinaNet
  full: SED-YOLO
paper:
  title: SED-YOLO (doi 10.1038/s41598-025-87199-x)
  images: [15749, 5297]
  pretrained: true # not stated; upstream's default
  reported: # the paper's "mAP" is read as mAP50
    baseline: {map50: 69.2, params: 7.05, gflops: 15.9, latency_ms: 2.1}
    full: {map50: 71.6}
