"""From trained weights to a deployed model: prediction, export, INT8, targets, and swapping the activation."""

import os
from importlib.util import find_spec

from detlab.utils.errors import DetlabError

# These libraries report usage over the network unless this is set before they are imported. The second serves
# OpenVINO and NNCF, and leaves the user's own consent file alone.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


def require(extra: str, *packages: str) -> None:
    """Call this before importing a module that needs these packages of an extra."""
    if missing := [name for name in packages if not find_spec(name)]:
        raise DetlabError(f"This needs {', '.join(missing)}. Run: pip install 'detlab[{extra}]'")


def require_onnx(extra: str = "export") -> None:
    """Check for what makes the ONNX graph, from which every format is converted."""
    require(extra, "onnx", "onnxscript", "onnxruntime")
