"""ONNX files, which ONNX Runtime runs and quantises."""

from detlab.deploy import no_telemetry  # noqa: F401

# isort: split
import copy
import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime

from detlab.deploy.formats import Array, Contents, Session
from detlab.deploy.layouts import INPUT

QUANTISED = (
    *("Conv", "ConvTranspose", "Add", "Mul", "Sigmoid", "Relu", "Clip", "LeakyRelu"),
    *("MaxPool", "AveragePool", "Resize", "Concat", "Split", "Slice"),
)  # attention's products and softmax stay in float


class Runner(Session):
    def __init__(self, contents: Contents, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the cores decode images
        (self.content,) = contents
        self.session = onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])

    def __call__(self, images: Array) -> list[Array]:
        return self.session.run(None, {INPUT: images})

    def operators(self) -> set[str]:
        return {node.op_type for node in onnx.load_from_string(self.content).graph.node}


def convert(graph: onnx.ModelProto) -> Contents:
    return (graph.SerializeToString(),)


def quantise(graph: onnx.ModelProto, inputs: Iterable[Array], symmetric: bool = False) -> Contents:
    """Write the QDQ graph. If `symmetric`, zero points are 0 and biases stay in float, as TensorRT requires.

    Weights have a scale for each channel. An activation's range is the mean of its range in each image, so that one
    odd image does not coarsen it. The last convolutions and the decoding stay in float.
    """
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = ({INPUT: images} for images in inputs)
    with tempfile.TemporaryDirectory() as folder, _without_advice():
        quantize_static(
            copy.deepcopy(graph),
            path := Path(folder, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=list(QUANTISED),
            nodes_to_exclude=_decoding_nodes(graph.graph),
            per_channel=True,
            reduce_range=True,  # weights of 7 bits, or else the sums saturate on x86 CPUs without VNNI
            activation_type=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={"CalibMovingAverage": True, "ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
        )
        return (path.read_bytes(),)


def _decoding_nodes(graph: onnx.GraphProto) -> list[str]:
    """The names of the nodes that no convolution reads from, directly or through others."""
    read_by_convolutions: set[str] = set()
    decoding = []
    for node in reversed(graph.node):
        feeds_one = not read_by_convolutions.isdisjoint(node.output)
        if feeds_one or node.op_type == "Conv":
            read_by_convolutions.update(node.input)
        if not feeds_one:
            decoding.append(node.name)
    return decoding


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser tells the root logger to simplify the graph first, which export has done."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
