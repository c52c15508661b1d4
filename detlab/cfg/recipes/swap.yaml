# What `detlab swap` starts from: many small, gentle steps at one image size.
steps: 2000
batch: 8
lr: 0.0006
momentum: 0.9
adamw_ratio: 0.3
weight_decay: 0
hold: 10%
progressive: []
val_every: 100
augment:
  close_mosaic: 30%
  saturation: 0.5
  value: 0.3
