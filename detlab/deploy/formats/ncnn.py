"""ncnn's files: the graph in a .param file and the weights in a .bin. PNNX converts them."""

import copy
import subprocess
import tempfile
from pathlib import Path

import ncnn
import numpy as np
import onnx

from detlab.deploy.formats import Array, Contents, Session, UnsupportedError

NAMES = "model.ncnn.param", "model.ncnn.bin"


class Runner(Session):
    def __init__(self, contents: Contents, threads: int) -> None:
        self.net = net = ncnn.Net()
        net.opt.num_threads = threads
        # It would choose 16 bits by itself where the CPU has them, and the results would depend on the machine.
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        with tempfile.TemporaryDirectory() as folder:
            graph, weights = (Path(folder, name) for name in NAMES)
            graph.write_bytes(contents[0])
            weights.write_bytes(contents[1])
            if net.load_param(str(graph)) or net.load_model(str(weights)):
                raise ValueError("its layers or its weights are not valid")
        self.outputs = [f"out{index}" for index in range(len(net.output_names()))]

    def __call__(self, images: Array) -> list[Array]:
        with self.net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(images[0]).clone())
            results = [extractor.extract(name) for name in self.outputs]
            if any(status for status, _ in results):
                raise ValueError("one of its layers failed")
            return [np.array(output)[None] for _, output in results]

    def operators(self) -> set[str]:
        return {layer.type for layer in self.net.layers()} - {"Input"}


def convert(graph: onnx.ModelProto) -> Contents:
    import pnnx

    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.graph.value_info}
    for output in (node.output[0] for node in graph.graph.node if node.op_type == "Reshape"):
        if shapes.get(output) and shapes[output][0].dim_value > 1:  # ncnn has no such axis, and would crash
            raise UnsupportedError(f"a Reshape that fills the batch axis, as area attention does (at {output})")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(_with_listed_axes(graph).SerializeToString())
        command = [pnnx.EXEC_PATH, "model.onnx", "fp16=0"]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            raise UnsupportedError(f"this graph (PNNX stopped after: {ended.stderr.strip()[-200:]})")
        layers, weights = (Path(folder, name).read_bytes() for name in NAMES)
    # PNNX passes on what it cannot convert, under PyTorch's name or its own: aten::erf, torch.topk, pnnx.Expression.
    kinds = {line.split()[0] for line in layers.decode().splitlines()[2:]}
    if unknown := sorted(kind for kind in kinds if not (kind.isalnum() and ncnn.layer_to_index(kind) >= 0)):
        raise UnsupportedError(f"the operator {', '.join(unknown)}")
    return layers, weights


def _with_listed_axes(graph: onnx.ModelProto) -> onnx.ModelProto:
    """PNNX turns a sum over a single axis into one over all, so such an axis is listed twice."""
    graph = copy.deepcopy(graph)
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.graph.initializer}
    for node in graph.graph.node:
        if node.op_type == "ReduceSum" and len(axes := constants.get(node.input[-1], ())) == 1:
            node.input[-1] = f"{node.output[0]}/axes"
            graph.graph.initializer.append(onnx.numpy_helper.from_array(np.repeat(axes, 2), node.input[-1]))
    return graph
