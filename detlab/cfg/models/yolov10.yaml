# YOLOv10: YOLOv8 with cheaper downsampling, attention and an NMS-free head. Larger scales use more compact blocks.
activation: silu
scales:
  n: {depth: 0.33, width: 0.25, max_channels: 1024}
  s: {depth: 0.33, width: 0.50, max_channels: 1024}
  m: {depth: 0.67, width: 0.75, max_channels: 768}
  b: {depth: 0.67, width: 1.00, max_channels: 512}
  l: {depth: 1.00, width: 1.00, max_channels: 512}
  x: {depth: 1.00, width: 1.25, max_channels: 512}

backbone:
  - {block: Conv, out: 64, kernel: 3, stride: 2, name: stem}
  - {block: Conv, out: 128, kernel: 3, stride: 2}
  - {block: C2f, out: 128, repeats: 3, shortcut: true, name: p2}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: C2f, out: 256, repeats: 6, shortcut: true, name: p3}
  - {block: SCDown, out: 512}
  - {block: C2f, out: 512, repeats: 6, shortcut: true, name: p4, at: {x: {block: C2fCIB}}}
  - {block: SCDown, out: 1024}
  - {block: C2fCIB, out: 1024, repeats: 3, shortcut: true, at: {n: {block: C2f}, s: {large_kernel: true}}}
  - {block: SPPF, out: 1024}
  - {block: PSA, out: 1024, name: p5}

neck:
  - {block: Upsample}
  - {block: Concat, from: [previous, p4]}
  - {block: C2f, out: 512, repeats: 3, name: down4, at: {b l x: {block: C2fCIB, shortcut: true}}}
  - {block: Upsample}
  - {block: Concat, from: [previous, p3]}
  - {block: C2f, out: 256, repeats: 3, name: small}
  - {block: Conv, out: 256, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down4]}
  - {block: C2f, out: 512, repeats: 3, name: medium, at: {m b l x: {block: C2fCIB, shortcut: true}}}
  - {block: SCDown, out: 512}
  - {block: Concat, from: [previous, p5]}
  - {block: C2fCIB, out: 1024, repeats: 3, shortcut: true, name: large, at: {n s: {large_kernel: true}}}

head: {block: Detect, from: [small, medium, large], depthwise: true, end_to_end: true}
