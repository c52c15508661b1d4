"""The runtimes and chips that a model can be priced on, and users' own."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from detlab.deploy import require, require_onnx
from detlab.deploy.formats import FORMATS, ExportFormat, find_format
from detlab.deploy.layouts import Layout, choose_layout
from detlab.deploy.vela import CONFIGURATIONS
from detlab.models.plugins import load_plugins
from detlab.utils.errors import DetlabError, suggest

Timer = Callable[[Path], float]
Registered = TypeVar("Registered", bound=Timer)


@dataclass(frozen=True)
class Target:
    """The file that a target takes. Unless it is `estimated` or has a `timer`, it is timed on this machine."""

    name: str
    format: ExportFormat
    int8: bool = False
    layout: Layout = "detlab"
    estimated: bool = False  # by Vela, in cycles
    timer: Timer | None = None

    @property
    def label(self) -> str:
        return f"{self.name} in {'INT8' if self.int8 else 'fp32'}"

    @property
    def file(self) -> str:
        """A name for the file that it takes, such as `model-int8.onnx` or `model-litert-raw-int8.tflite`."""
        words = "model", self.format.name, self.layout, "int8" if self.int8 else "fp32"
        return "-".join(word for word in words if word not in ("onnx", "detlab", "fp32")) + self.format.suffixes[0]


SHIPPED = [
    Target("onnxruntime", FORMATS["onnx"]),
    Target("openvino", FORMATS["openvino"]),
    Target("litert", FORMATS["litert"], int8=True, layout="raw"),
    Target("ncnn", FORMATS["ncnn"]),
    *(Target(name, FORMATS["litert"], int8=True, layout="raw", estimated=True) for name in CONFIGURATIONS),
]
TARGETS = {target.name: target for target in SHIPPED}


def register_target(
    name: str, *, format: str = "onnx", int8: bool = False, layout: Layout | None = None
) -> Callable[[Registered], Registered]:
    """Make your own board available to `--target` under `name`.

    Give it a function that takes the path of an exported file, and returns the milliseconds that one image takes on
    the board. `format`, `int8` and `layout` say which file that is, as they do for `export`.
    """
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise DetlabError(f'Give the target a name without spaces, as in register_target("my-board"), not {name!r}.')
    if any(name.lower() == target.name for target in SHIPPED):
        raise DetlabError(f"The target name '{name}' is taken. Register yours under another.")
    chosen = find_format(format, int8=int8)
    target = Target(name, chosen, int8, choose_layout(layout, chosen, int8))

    def register(timer: Registered) -> Registered:
        TARGETS[name.lower()] = replace(target, timer=timer)
        return timer

    return register


def find_target(name: str, *, int8: bool = False) -> Target:
    """Return a target whose packages are installed. With `int8`, one that would take fp32 takes INT8."""
    load_plugins()
    if (target := TARGETS.get(name.lower())) is None:
        raise DetlabError(f"Unknown target '{name}'. {suggest(name, TARGETS)} Load your own with --plugin FILE.py.")
    format = find_format(target.format.name, int8=int8)
    require_onnx(format.extra)
    require(format.extra, *format.packages, *(["ethosu"] if target.estimated else []))
    return replace(target, int8=target.int8 or int8)
