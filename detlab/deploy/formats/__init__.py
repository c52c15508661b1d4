"""The formats that a model is exported in. Each is one module here, which is a `Toolchain`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from detlab.deploy import require
from detlab.utils.errors import DetlabError, suggest

if TYPE_CHECKING:
    from onnx import ModelProto

Array = NDArray[np.float32]
Contents = tuple[bytes, ...]  # of a model's file, and of the .bin beside it if the format has one


class UnsupportedError(Exception):
    """A toolchain cannot take a graph. The message names what it cannot take."""


class Session(ABC):
    """A model in its runtime, on the CPU."""

    @abstractmethod
    def __init__(self, contents: Contents, threads: int) -> None: ...

    @abstractmethod
    def __call__(self, images: Array) -> list[Array]:
        """Return the outputs for `images` [B, 3, H, W] as the ONNX graph gives them: in float, channels first."""

    @abstractmethod
    def operators(self) -> set[str]:
        """Return the names of the operators in the file."""

    def repeatable(self, images: Array) -> Callable[[], object]:
        """Return a call that does the runtime's own work and no more, to be timed."""
        return partial(self, images)

    def fallbacks(self) -> dict[str, int]:
        """Count the operators that the runtime's fast kernels do not take."""
        return {}


class Toolchain(Protocol):
    Runner: type[Session]

    def convert(self, graph: "ModelProto") -> Contents: ...

    def quantise(self, graph: "ModelProto", inputs: Iterable[Array]) -> Contents:
        """Convert to INT8, with ranges from `inputs`. Only a format with `int8` has this."""


@dataclass(frozen=True)
class ExportFormat:
    name: str
    runtime: str
    extra: str
    packages: tuple[str, ...]
    suffixes: tuple[str, ...]
    int8: bool = True
    dynamic: bool = True

    def toolchain(self) -> Toolchain:
        require(self.extra, *self.packages)
        return cast(Toolchain, import_module(f"{__name__}.{self.name}"))

    def paths(self, path: Path) -> list[Path]:
        return [path, *map(path.with_suffix, self.suffixes[1:])]


FORMATS = {
    "onnx": ExportFormat("onnx", "ONNX Runtime", "export", ("onnx", "onnxruntime"), (".onnx",)),
    "openvino": ExportFormat("openvino", "OpenVINO", "openvino", ("openvino", "nncf"), (".xml", ".bin")),
    "litert": ExportFormat("litert", "LiteRT", "litert", ("ai_edge_litert", "onnx"), (".tflite",), dynamic=False),
    "ncnn": ExportFormat(
        "ncnn", "ncnn", "ncnn", ("ncnn", "pnnx", "onnx"), (".param", ".bin"), int8=False, dynamic=False
    ),
}


def find_format(name: str, *, int8: bool = False) -> ExportFormat:
    if name not in FORMATS:
        raise DetlabError(f"format is {name!r}. {suggest(name, FORMATS)}")
    if int8 and not FORMATS[name].int8:
        raise DetlabError(f"The Python packages of {name} hold no quantiser. Leave --int8 out.")
    return FORMATS[name]


def format_of(path: Path) -> ExportFormat | None:
    """Return the format that a file's name stands for, or None if it is not that of an exported file."""
    return next((each for each in FORMATS.values() if path.suffix.lower() == each.suffixes[0]), None)
