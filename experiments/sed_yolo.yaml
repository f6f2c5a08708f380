# The ablation of SED-YOLO on DOTA. Each row is read as one change to the baseline, and `full` has them all.
base:
  model: yolov5s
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
  head.objectness_from: position
  head.keep_tiny: false
rows:
  baseline: {}
  sac: {backbone: sac}
  ema: {attention: ema}
  adaptive: {neck: adaptive}
  dyhead: {head: p2_dyhead, neck.wide: true, neck.skip_levels: [p4]}
  full: {backbone: sac, attention: ema, neck: adaptive, head: p2_dyhead, neck.wide: true}
names:
  sac: + SAC
  ema: + EMA
  adaptive: + Adaptive fusion
  dyhead: + P2 DyHead
  full: SED-YOLO
paper:
  title: SED-YOLO (doi 10.1038/s41598-025-87199-x)
  images: [15749, 5297]
  pretrained: true # not stated; upstream's default. Add weights=yolov5s.pt
  reported: # the paper's "mAP" is read as mAP50; a reported gain is added to the baseline's 69.2
    baseline: {map50: 69.2, params: 7.05, gflops: 15.9, latency_ms: 2.1}
    sac: {map50: 69.9}
    ema: {map50: 70.1}
    adaptive: {map50: 69.8}
    dyhead: {map50: 71.0, params: 7.96, gflops: 36.8, latency_ms: 4.2}
    full: {map50: 71.6}
