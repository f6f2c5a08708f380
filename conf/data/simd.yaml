name: simd
root: null
split: val # test: train on training + validation, and score testing
classes: [car, truck, van, longvehicle, bus, airliner, propeller, trainer, chartered, fighter, other, stairtruck,
  pushbacktruck, helicopter, boat]
