# The pretrained MobileNetV4-small of timm (Qin et al., arXiv 2404.10518; Apache-2.0) under the neck and head of YOLOv8n.
# Every activation is ReLU. Building it downloads the weights.
activation: p5=relu,neck=relu,head=relu

backbone:
  - {block: Timm, model: mobilenetv4_conv_small.e2400_r224_in1k, pretrained: true, name: body}
  - {block: Level, from: body, stride: 8, name: p3}
  - {block: Level, from: body, stride: 16, name: p4}
  - {block: Level, from: body, stride: 32}
  - {block: SPPF, out: 256, name: p5}

neck:
  - {block: Upsample}
  - {block: Concat, from: [previous, p4]}
  - {block: C2f, out: 128, name: down4}
  - {block: Upsample}
  - {block: Concat, from: [previous, p3]}
  - {block: C2f, out: 64, name: small}
  - {block: Conv, out: 64, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, down4]}
  - {block: C2f, out: 128, name: medium}
  - {block: Conv, out: 128, kernel: 3, stride: 2}
  - {block: Concat, from: [previous, p5]}
  - {block: C2f, out: 256, name: large}

head: {block: Detect, from: [small, medium, large]}
