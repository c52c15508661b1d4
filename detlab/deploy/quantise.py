"""Static INT8 quantisation of an exported file, by ONNX Runtime."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from detlab.data.dataset import Dataset
from detlab.deploy.layouts import INPUT
from detlab.deploy.runtime import OnnxNetwork
from detlab.deploy.sources import read_picture, some_files
from detlab.evaluation.inference import letterbox
from detlab.utils.console import progress_bar
from detlab.utils.files import atomic

Feed = dict[str, NDArray[np.float32]]
CALIBRATION_IMAGES = 128
QUANTISED = (
    *("Conv", "ConvTranspose", "Add", "Mul", "Sigmoid", "Relu", "Clip", "LeakyRelu"),
    *("MaxPool", "AveragePool", "Resize", "Concat", "Split", "Slice"),
)  # attention's products and softmax stay in float


def quantise(source: Path, path: Path, train: Dataset, images: int = CALIBRATION_IMAGES) -> None:
    """Write the fp32 file `source` again with integer weights and activations, calibrated on `images` of `train`.

    Weights have a scale for each channel. An activation's range is the mean of its range in each image, so that one
    odd image does not coarsen it. The last convolutions and the decoding stay in float.
    """
    graph = onnx.load(source)
    with atomic(path) as temporary, _without_advice(), progress_bar("Calibrating") as show:
        quantize_static(
            graph,
            temporary,
            _Calibration(_inputs(OnnxNetwork(source), train, images, show)),
            op_types_to_quantize=list(QUANTISED),
            nodes_to_exclude=_decoding_nodes(graph.graph),
            per_channel=True,
            reduce_range=True,  # weights of 7 bits, or else the sums saturate on x86 CPUs without VNNI
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={"CalibMovingAverage": True},
        )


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


def _inputs(network: OnnxNetwork, train: Dataset, count: int, show: Callable[[float], None]) -> Iterator[Feed]:
    """Yield each image as `val` and `predict` would give it to the network."""
    files = some_files(train, count)
    for done, file in enumerate(files):
        picture = read_picture(file, network.header.imgsz, network.pixel_range or train.pixel_range)
        images, _ = letterbox([picture], network.padded_size(*picture.pixels.shape[1::-1]), network.device)
        yield {INPUT: images.contiguous().numpy()}
        show(done / len(files))


class _Calibration(CalibrationDataReader):
    def __init__(self, feeds: Iterator[Feed]) -> None:
        self.feeds = feeds

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser tells the root logger to simplify the graph first, which export has done."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
