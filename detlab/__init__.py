"""Train YOLO-style detectors, swap their activations, and measure what that changes."""

__version__ = "0.1.0"
