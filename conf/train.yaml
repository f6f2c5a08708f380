defaults:
  - schema
  - _self_
  - model: yolov5n
  - backbone: stock
  - neck: none
  - head: p3
  - loss: ciou
  - attention: none
  - block: stock
  - downsample: stock
  - upsample: stock
  - fusion: stock
  - spp: stock
  - activation: stock
  - assigner: stock
  - recipe: default
  - data: demo
  - logger: wandb
  - callbacks: none
  - task: detect
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # or auto: add seeds until every comparison has a verdict
max_seeds: null # for each row under seed=auto; by default 20
max_hours: null # under seed=auto, no round starts that would end later
sequential: false # verdicts allow for seeds that were added after looking; seed=auto sets it
margin: null # the largest difference, in points, that counts as equivalent; by default 0.5
epochs: 100
imgsz: 640 # the long side to which images are resized
batch: 16
val_interval: null # epochs between validations; by default about ten in a run
weights: null # one of our checkpoints, or an upstream YOLO .pt file
protocol: coco # or yolo (the papers' AP interpolation) or dota (the devkit's)
scorer: hotcoco # or pycocotools: the same metrics, slower

study: null # by default the experiment's name, else the data's
baseline: null # an experiment's row, or choices such as {neck:se}
results_dir: results
figures: true # end a sweep with the figures and report.html, not only the tables
accept_stale: false # reuse finished runs although code that they use has changed
extendable: true # keep extend.ckpt, from which a run with more epochs continues
device: auto # cpu, cuda or cuda:N
devices: 1 # more than one trains each run with DDP
concurrent_runs: null # runs that share one GPU; by default from the size of a batch
compile: null # torch.compile on a GPU: true, false, or by default only for long runs
precision: auto # 32-true, bf16-mixed or 16-mixed
workers: null # loader processes; by default from the device and the cores

wandb:
  mode: offline # online or disabled
  project: nadirlab
  entity: null

hydra:
  output_subdir: null
  run:
    dir: ${results_dir}/.hydra
  sweep:
    dir: ${results_dir}/.hydra
    subdir: .
  help:
    template: |
      Train a detector, evaluate it and rewrite its study's table.

        python train.py [-m] [--config-dir DIR] KEY=VALUE ...
        python train.py -m neck=se,none head=p2,p3 seed=0,1,2
        python train.py -m hydra/sweeper=optuna neck=se,none "recipe.lr=tag(log,interval(0.001,0.03))"
        python train.py data=custom data.root=PATH model=yolov9t epochs=50

      Without a checkout, write `nadirlab train` for `python train.py`.
      -m runs every combination of the values.
      --config-dir adds your own options; --cfg job prints the config and stops.
      --overwrite replaces the report files that you edited.

      Groups, chosen as GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Keys, set as KEY=VALUE. The demo has a short schedule; other data gets epochs=100 imgsz=640:

      $CONFIG
