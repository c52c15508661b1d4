# YOLOv5 as of release 3.1: Hardswish in every Conv, and LeakyReLU where BottleneckCSP joins its two paths.
# Release 4.0 changed the blocks and the activation together. `--act silu` on this file changes the activation alone.
activation: >-
  hardswish,
  model.2.act=leaky_relu, model.4.act=leaky_relu, model.6.act=leaky_relu, model.9.act=leaky_relu,
  model.13.act=leaky_relu, model.17.act=leaky_relu, model.20.act=leaky_relu, model.23.act=leaky_relu
scales:
  s: {depth: 0.33, width: 0.50}
  m: {depth: 0.67, width: 0.75}
  l: {depth: 1.00, width: 1.00}
  x: {depth: 1.33, width: 1.25}

backbone:
  - {block: Focus, out: 64, kernel: 3, name: stem}
  - {block: Conv, out: 128, kernel: 3, stride: 2}
  - {block: BottleneckCSP, out: 128, repeats: 3, name: p2}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: BottleneckCSP, out: 256, repeats: 9, name: p3}
  - {block: Conv, out: 512, kernel: 3, stride: 2}
  - {block: BottleneckCSP, out: 512, repeats: 9, name: p4}
  - {block: Conv, out: 1024, kernel: 3, stride: 2}
  - {block: SPP, out: 1024}
  - {block: BottleneckCSP, out: 1024, repeats: 3, shortcut: false, name: p5}

neck:
  - {block: Conv, out: 512, name: down5}
  - {block: Upsample}
  - {block: Concat, from: [previous, p4]}
  - {block: BottleneckCSP, out: 512, repeats: 3, shortcut: false}
  - {block: Conv, out: 256, name: down4}
  - {block: Upsample}
  - {block: Concat, from: [previous, p3]}
  - {block: BottleneckCSP, out: 256, repeats: 3, shortcut: false, name: small}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down4]}
  - {block: BottleneckCSP, out: 512, repeats: 3, shortcut: false, name: medium}
  - {block: Conv, out: 512, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down5]}
  - {block: BottleneckCSP, out: 1024, repeats: 3, shortcut: false, name: large}

head:
  block: AnchorDetect
  from: [small, medium, large]
  anchors:
    - [[10, 13], [16, 30], [33, 23]]
    - [[30, 61], [62, 45], [59, 119]]
    - [[116, 90], [156, 198], [373, 326]]
