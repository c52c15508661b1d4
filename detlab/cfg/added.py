"""Settings that are newer than some stored runs and studies, with the values that those were trained under."""

from collections.abc import Mapping
from typing import Any

from detlab.cfg.loader import Options, merge

BEFORE_THEY_EXISTED: Options = {
    "tile": 0,
    "balance": 0.0,
    "pretrained_lr": 1.0,
    "freeze_bn": False,
    "patience": 0,
    "logger": [],
    "loss": {"box_loss": "ciou", "class_loss": "bce", "whole_loss": None},
}


def completed(stored: Mapping[str, Any]) -> Options:
    """Add to the stored settings of a run, or the stored defaults of a study, those that did not exist then."""
    return merge(BEFORE_THEY_EXISTED, stored)
