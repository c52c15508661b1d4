"""LiteRT's .tflite files, in which images and feature maps have their channels last.

detlab writes them itself. Google's quantiser leaves LeakyReLU in float, which sends most of a network back from an NPU
to the CPU, and its converter holds typing-extensions, and so pydantic, at old versions.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from detlab.deploy.formats import Array, Contents, Session
from detlab.deploy.formats.litert.integers import Ranges, make_integer
from detlab.deploy.formats.litert.translation import translate

if TYPE_CHECKING:
    from onnx import ModelProto


class Runner(Session):
    def __init__(self, contents: Contents, threads: int) -> None:
        self.interpreter = Interpreter(model_content=contents[0], num_threads=threads)
        self.interpreter.allocate_tensors()
        (self.input,), self.outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()

    def __call__(self, images: Array) -> list[Array]:
        self.repeatable(images)()
        return [self._read(output) for output in self.outputs]

    def repeatable(self, images: Array) -> Callable[[], object]:
        scale, zero = self.input["quantization"]
        values = (np.rint(images / scale) + zero).clip(-128, 127) if scale else images
        self.interpreter.set_tensor(self.input["index"], values.transpose(0, 2, 3, 1).astype(self.input["dtype"]))
        return self.interpreter.invoke

    def operators(self) -> set[str]:
        return {node["op_name"] for node in self.interpreter._get_ops_details()} - {"DELEGATE"}

    def fallbacks(self) -> dict[str, int]:
        """Count what XNNPACK left. Its nodes are listed after those that they replace."""
        makers = {index: node for node in self.interpreter._get_ops_details() for index in node["outputs"]}
        running, wanted = {}, [output["index"] for output in self.outputs]
        while wanted:
            if (node := makers.get(wanted.pop())) and node["index"] not in running:
                running[node["index"]] = node["op_name"]
                wanted.extend(node["inputs"])
        return dict(Counter(name for name in running.values() if name != "DELEGATE"))

    def _read(self, output: dict[str, Any]) -> Array:
        values, (scale, zero) = self.interpreter.get_tensor(output["index"]), output["quantization"]
        values = (values.astype(np.float32) - zero) * scale if scale else values
        return values.transpose(0, 3, 1, 2) if values.ndim == 4 else values


def convert(graph: "ModelProto") -> Contents:
    return (translate(graph).serialised(),)


def quantise(graph: "ModelProto", inputs: Iterable[Array]) -> Contents:
    program = translate(graph)
    tensors = [operator.output for operator in program.operators]
    watching = Runner((program.serialised(outputs=tensors),), threads=1)
    seen = np.array([[(values.min(), values.max()) for values in watching(images)] for images in inputs])
    ranges: Ranges = dict(zip(tensors, seen.transpose(1, 0, 2), strict=True))
    make_integer(program, ranges)
    return (program.serialised(),)
