# The comparison detectors of the improved YOLOv9 paper. It gives no settings for them, so they use those of the
# proposed model, with each family's learning rate.
base:
  data: simd
  recipe: yolov9
  protocol: yolo
  epochs: 300
  imgsz: 640
  batch: 4
  data.split: test
rows:
  ssd: {model: ssd}
  fasterrcnn: {model: fasterrcnn}
  yolov5s: {model: yolov5s, head.keep_tiny: false}
  yolov5l: {model: yolov5l, head.keep_tiny: false}
  yolov7: {model: yolov7, head.keep_tiny: false}
  yolov8s: {model: yolov8s, head.keep_tiny: false}
  yolov8l: {model: yolov8l, head.keep_tiny: false}
  baseline: {model: yolov9c, head.keep_tiny: false}
  improved: {model: yolov9c, backbone: c3, head: p2, loss: giou, neck: se, head.width_from: finest, head.keep_tiny: false}
names:
  ssd: SSD
  fasterrcnn: Faster R-CNN
  yolov5s: YOLOv5s
  yolov5l: YOLOv5l
  yolov7: YOLOv7
  yolov8s: YOLOv8s
  yolov8l: YOLOv8l
  improved: Improved YOLOv9
paper:
  title: Improved YOLOv9-based remote sensing image detection method (doi 10.1038/s41598-025-28528-y)
  images: [4000, 1000]
  reported: # from the paper's text: metrics in %, parameters in millions, complexity of the training graph
    ssd: {precision: 81.18, recall: 77.27, map50: 81.99}
    fasterrcnn: {precision: 64.55, recall: 81.38, map50: 76.76}
    yolov5s: {params: 7.05, fps: 294.1}
    yolov7: {precision: 84.5}
    baseline: {precision: 83.9, recall: 83.0, map50: 85.7, map: 70.8, params: 50.73, gflops: 236.8, fps: 58.4}
    improved: {precision: 81.5, recall: 84.1, map50: 86.6, map: 71.5, params: 39.97, gflops: 304.0, fps: 84.0}
