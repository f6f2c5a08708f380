# The improved YOLOv9's training settings. Those that the paper omits are from YOLOv9's published COCO run.
defaults:
  - yolov5
  - _self_

scale: 0.9
mixup: 0.15
whole_share: 0.05 # 15 of 300 epochs
nms_iou: 0.7
