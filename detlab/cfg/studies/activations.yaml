# detlab ablate activations --data DATASET --epochs 15 --imgsz 320
title: SiLU, LeakyReLU or Hardswish
acts: [silu, leaky_relu, hardswish]
tune_lr: true
seeds: 5
