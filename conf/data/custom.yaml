name: custom
root: null # a folder, its data.yaml or a COCO file
