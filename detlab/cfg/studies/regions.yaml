# ReLU in one region at a time, and everywhere, in a SiLU network.
title: ReLU in the backbone, the neck or the head
settings: {act: silu}
arms:
  silu:
  relu backbone: {act: backbone=relu}
  relu neck: {act: neck=relu}
  relu head: {act: head=relu}
  relu everywhere: {act: relu}
seeds: 5
