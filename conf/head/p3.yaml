levels: [p3, p4, p5]
width_from: p3 # anchor-free heads. finest: as upstream, where adding P2 halves the width of every head
objectness_from: level # YOLOv5 and v7. position: as upstream, where adding P2 reweights the other levels
keep_tiny: true # every box is assigned a positive, however small. false: as upstream
grouped: true # YOLOv9. false: YOLOv8's layers, as in Ultralytics' YOLOv9
# The loss terms' weights; null is the model's own.
box_gain: null
class_gain: null
dfl_gain: null # anchor-free heads; YOLO26's L1 term
objectness_gain: null # anchor heads
angle_gain: null # task=obb
