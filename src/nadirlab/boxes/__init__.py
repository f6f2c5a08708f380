"""Box geometry, IoU, NMS and tile merging. `geometry` defines the two kinds of box."""
