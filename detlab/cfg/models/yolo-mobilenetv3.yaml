# timm's MobileNetV3-Large under the neck and head of YOLOv8n. `pretrained: true` downloads weights.
# The body keeps its own activations: ReLU in the early blocks and the squeeze layers, and Hardswish elsewhere.
activation: p5=hardswish,neck=hardswish,head=hardswish

backbone:
  - {block: Timm, model: mobilenetv3_large_100, pretrained: false, name: body}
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
