# The recipe that YOLO26 trains with from scratch: the `reference` schedule, with MuSGD in place of SGD.
# The end-to-end head brings its own loss schedule (`loss.one_to_many`), whatever the recipe.
optimizer: musgd
momentum: 0.937
nominal_batch: 64
warmup: 3 epochs
warmup_momentum: 0.8
hold: 0%
final_lr: 0.01
ema: 0.9999
bn_momentum: 0.03
progressive: []
priors: false
pretrained_lr: 1
freeze_bn: false
balance: 0
loss:
  cls: 0.5
augment:
  close_mosaic: 10 epochs
  scale: 0.5
  saturation: 0.7
  value: 0.4
