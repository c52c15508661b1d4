"""Writes the weights and outputs in this folder that are missing. Those that exist stand for users' files."""

from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file

from detlab.models.detector import Detector
from detlab.models.spec import resolve
from detlab.models.weights import save_weights

MODELS = {
    "anchor_free": """
        activation: silu,neck=prelu,head=quick_gelu
        classes: 2
        backbone:
          - {block: Conv, out: 8, kernel: 3, stride: 4}
          - {block: C2f, out: 8, shortcut: true, activation: acon_c}
          - {block: C3k2, out: 8, c3k: true, name: fine}
          - {block: SCDown, out: 8}
          - {block: SPPF, out: 8, shortcut: true, linear: true}
          - {block: C2PSA, out: 8, gated: true}
          - {block: A2C2f, out: 8, areas: 4, residual: true}
        neck:
          - {block: Upsample}
          - {block: Concat, from: [previous, fine]}
          - {block: C2fCIB, out: 8, large_kernel: true}
        head: {block: Detect, bins: 4, depthwise: true, end_to_end: true}
    """,
    "anchor_based": """
        activation: hardswish,neck=leaky_relu
        classes: 2
        backbone:
          - {block: Focus, out: 8}
          - {block: ADown, out: 8}
          - {block: BottleneckCSP, out: 8, name: fine}
          - {block: GhostConv, out: 8, kernel: 3, stride: 2, activation: frelu}
          - {block: SPP, out: 8}
        neck:
          - {block: C3, out: 8}
        head: {block: AnchorDetect, from: [fine, previous], anchors: 1}
    """,
}


@torch.no_grad()
def write(path: Path, text: str) -> None:
    torch.manual_seed(0)
    model, images = Detector(resolve(yaml.safe_load(text), path.name)), torch.rand(8, 3, 32, 32)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for _ in range(200):
        model(images)
    boxes, scores = model.decode(model.eval()(images[:1]))
    save_weights(path, model)
    save_file({"images": images[:1], "boxes": boxes, "scores": scores}, path.with_suffix(".outputs.safetensors"))


if __name__ == "__main__":
    for name, text in MODELS.items():
        if not (path := Path(__file__).with_name(f"{name}.safetensors")).exists():
            write(path, text)
