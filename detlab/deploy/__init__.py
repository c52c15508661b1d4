"""From trained weights to a deployed model: prediction, export, INT8, targets, and swapping the activation."""

from importlib.util import find_spec

from detlab.utils.errors import DetlabError


def require(extra: str, *packages: str) -> None:
    """Call this before importing a module that needs these packages of an extra."""
    from detlab.deploy import no_telemetry  # noqa: F401

    if missing := [name for name in packages if not find_spec(name)]:
        raise DetlabError(f"This needs {', '.join(missing)}. Run: pip install 'detlab[{extra}]'")


def require_onnx(extra: str = "export") -> None:
    """Check for what makes the ONNX graph, from which every format is converted."""
    require(extra, "onnx", "onnxscript", "onnxruntime")
