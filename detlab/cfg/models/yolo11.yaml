# YOLO11: C3k2 blocks, attention at stride 32, and a depthwise class branch.
activation: silu
scales:
  n: {depth: 0.5, width: 0.25, max_channels: 1024}
  s: {depth: 0.5, width: 0.50, max_channels: 1024}
  m: {depth: 0.5, width: 1.00, max_channels: 512}
  l: {depth: 1.0, width: 1.00, max_channels: 512}
  x: {depth: 1.0, width: 1.50, max_channels: 512}

backbone:
  - {block: Conv, out: 64, kernel: 3, stride: 2, name: stem}
  - {block: Conv, out: 128, kernel: 3, stride: 2}
  - {block: C3k2, out: 256, repeats: 2, expansion: 0.25, name: p2, at: &wide {m l x: {c3k: true}}}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: C3k2, out: 512, repeats: 2, expansion: 0.25, name: p3, at: *wide}
  - {block: Conv, out: 512, kernel: 3, stride: 2}
  - {block: C3k2, out: 512, repeats: 2, c3k: true, name: p4}
  - {block: Conv, out: 1024, kernel: 3, stride: 2}
  - {block: C3k2, out: 1024, repeats: 2, c3k: true}
  - {block: SPPF, out: 1024}
  - {block: C2PSA, out: 1024, repeats: 2, name: p5}

neck:
  - {block: Upsample}
  - {block: Concat, from: [previous, p4]}
  - {block: C3k2, out: 512, repeats: 2, name: down4, at: *wide}
  - {block: Upsample}
  - {block: Concat, from: [previous, p3]}
  - {block: C3k2, out: 256, repeats: 2, name: small, at: *wide}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down4]}
  - {block: C3k2, out: 512, repeats: 2, name: medium, at: *wide}
  - {block: Conv, out: 512, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, p5]}
  - {block: C3k2, out: 1024, repeats: 2, c3k: true, name: large}

head: {block: Detect, from: [small, medium, large], depthwise: true}
