"""OpenVINO's IR: the graph in an .xml file and the weights in a .bin. NNCF quantises it."""

from detlab.deploy import no_telemetry  # noqa: F401

# isort: split
import io
import logging
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import openvino

from detlab.deploy.formats import Array, Contents, Session, UnsupportedError

if TYPE_CHECKING:
    from onnx import ModelProto

# Each core that runs a model replaces the thread's signal stack, and puts the last one back when it is freed. Two that
# are freed in the wrong order leave a stack that is gone, and the next Ctrl-C is then a segmentation fault.
CORE = openvino.Core()


class Runner(Session):
    def __init__(self, contents: Contents, threads: int) -> None:
        self.model = CORE.read_model(*contents)
        # It would choose bf16 by itself where the CPU has it, and the results would depend on the machine.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self.request = CORE.compile_model(self.model, "CPU", options).create_infer_request()

    def __call__(self, images: Array) -> list[Array]:
        return list(self.request.infer([images]).to_tuple())

    def operators(self) -> set[str]:
        return {node.get_type_name() for node in self.model.get_ops()} - {"Constant", "Parameter", "Result"}


def convert(graph: "ModelProto") -> Contents:
    return _saved(_read(graph))


def quantise(graph: "ModelProto", inputs: Iterable[Array]) -> Contents:
    """Quantise all but the decoding. Activations get zero points, since SiLU's values lie mostly above zero."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    model, images = _read(graph), list(inputs)
    with redirect_stdout(io.StringIO()):  # its progress bars
        quantised = nncf.quantize(
            model,
            nncf.Dataset(images),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(images),
            ignored_scope=nncf.IgnoredScope(names=_decoding_nodes(model), types=["MatMul"], validate=False),
        )
    return _saved(quantised)


def _decoding_nodes(model: openvino.Model) -> list[str]:
    """Return the names of the nodes between the last convolutions and the outputs."""
    decoding, nodes = set(), list(model.get_results())
    while nodes:
        node = nodes.pop()
        if node.get_type_name() not in ("Convolution", "Constant", "ShapeOf"):
            decoding.add(node.get_friendly_name())
            nodes += [value.get_node() for value in node.input_values()]
    return sorted(decoding)


def _read(graph: "ModelProto") -> openvino.Model:
    try:
        return CORE.read_model(graph.SerializeToString())
    except RuntimeError as error:
        raise UnsupportedError(f"this graph ({str(error).strip().splitlines()[-1]})") from error


def _saved(model: openvino.Model) -> Contents:
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(model, path := Path(folder, "model.xml"), compress_to_fp16=False)
        return path.read_bytes(), path.with_suffix(".bin").read_bytes()
