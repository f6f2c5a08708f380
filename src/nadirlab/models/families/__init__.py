"""The blocks and widths of each YOLO family."""
