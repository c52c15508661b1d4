# ReLU in one region at a time, and everywhere, in a SiLU network.
title: ReLU in the backbone, the neck or the head
settings: {act: silu}
arms:
  silu:
  relu backbone: {act: backbone=relu}
  relu neck: {act: neck=relu}
  relu head: {act: head=relu}
  relu everywhere: {act: relu}
skip_empty_regions: true  # YOLOv5's head is one linear convolution
seeds: 5
