# YOLOv5 (release 6.0 and later): C3 blocks and the anchor-based head. The anchors are those of the YOLOv3 paper.
activation: silu
scales:
  n: {depth: 0.33, width: 0.25}
  s: {depth: 0.33, width: 0.50}
  m: {depth: 0.67, width: 0.75}
  l: {depth: 1.00, width: 1.00}
  x: {depth: 1.33, width: 1.25}

backbone:
  - {block: Conv, out: 64, kernel: 6, stride: 2, name: stem}
  - {block: Conv, out: 128, kernel: 3, stride: 2}
  - {block: C3, out: 128, repeats: 3, name: p2}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: C3, out: 256, repeats: 6, name: p3}
  - {block: Conv, out: 512, kernel: 3, stride: 2}
  - {block: C3, out: 512, repeats: 9, name: p4}
  - {block: Conv, out: 1024, kernel: 3, stride: 2}
  - {block: C3, out: 1024, repeats: 3}
  - {block: SPPF, out: 1024, name: p5}

neck:
  - {block: Conv, out: 512, name: down5}
  - {block: Upsample}
  - {block: Concat, from: [previous, p4]}
  - {block: C3, out: 512, repeats: 3, shortcut: false}
  - {block: Conv, out: 256, name: down4}
  - {block: Upsample}
  - {block: Concat, from: [previous, p3]}
  - {block: C3, out: 256, repeats: 3, shortcut: false, name: small}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down4]}
  - {block: C3, out: 512, repeats: 3, shortcut: false, name: medium}
  - {block: Conv, out: 512, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down5]}
  - {block: C3, out: 1024, repeats: 3, shortcut: false, name: large}

head:
  block: AnchorDetect
  from: [small, medium, large]
  anchors:
    - [[10, 13], [16, 30], [33, 23]]
    - [[30, 61], [62, 45], [59, 119]]
    - [[116, 90], [156, 198], [373, 326]]
