"""From trained weights to a deployed model: prediction, ONNX export, INT8, and swapping the activation."""

import os
from importlib.util import find_spec

from detlab.utils.errors import DetlabError

# ONNX Runtime's official builds report usage over the network unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def require_onnx() -> None:
    """Call this before importing a module that needs the `export` extra."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise DetlabError(f"ONNX files need {', '.join(missing)}. Run: pip install 'detlab[export]'")
