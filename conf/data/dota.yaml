# DOTA's scenes with their labelTxt, or tiles cut from them. The classes of v1.5 and v2.0 are added if they occur.
name: dota
root: null
tile: 1024
overlap: 200
classes: [plane, ship, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, harbor,
  bridge, large-vehicle, small-vehicle, helicopter, roundabout, soccer-ball-field, swimming-pool]
