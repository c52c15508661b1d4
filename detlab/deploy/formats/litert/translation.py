"""From an ONNX graph of a fixed shape to LiteRT's operators, with the channels last."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from detlab.deploy.formats import UnsupportedError
from detlab.deploy.formats.litert.program import Operand, Operator, Program

Order = tuple[int, ...]  # the ONNX axis that each of an operand's axes holds
CHANNELS_LAST = 0, 2, 3, 1
ELEMENTWISE = {name: name.upper() for name in ("Add", "Sub", "Mul", "Abs", "Exp", "Tanh")}
ELEMENTWISE |= {"Max": "MAXIMUM", "Min": "MINIMUM", "Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH"}
ALIKE = {
    **dict.fromkeys(ELEMENTWISE, "elementwise"),
    **dict.fromkeys(["Flatten", "Squeeze", "Unsqueeze"], "reshape"),
    **dict.fromkeys(["MaxPool", "AveragePool"], "pool"),
    **dict.fromkeys(["ReduceSum", "ReduceMean", "GlobalAveragePool"], "reduce"),
}


def translate(model: onnx.ModelProto) -> Program:
    graph = onnx.shape_inference.infer_shapes(model).graph
    translator = _GraphTranslator(graph)
    if unknown := sorted({node.op_type for node in graph.node if not hasattr(translator, _method(node))}):
        raise UnsupportedError(f"the operator {', '.join(unknown)}")
    for node in graph.node:
        translator.node = node
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        getattr(translator, _method(node))(*node.input, **attributes)
    for output in graph.output:
        rank = len(translator.shapes[output.name])
        operand = translator.get(output.name, CHANNELS_LAST if rank == 4 else range(rank))
        operand.name = output.name
        translator.program.outputs.append(operand)
    return translator.program


def _method(node: onnx.NodeProto) -> str:
    return "on_" + ALIKE.get(node.op_type, node.op_type.lower())


def _integers(values: Any) -> Operand:
    return Operand("", np.shape(values), np.array(values, np.int32))


def _floats(values: Any) -> Operand:
    return Operand("", np.shape(values), np.array(values, np.float32))


class _GraphTranslator:
    """Each method `on_...` takes a node's inputs and attributes. Axes are only moved when an operator needs it."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        self.shapes = {name: constant.shape for name, constant in self.constants.items()}
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.shapes[value.name] = tuple(side.dim_value for side in value.type.tensor_type.shape.dim)
        self.readers = Counter(name for node in graph.node for name in node.input)
        self.node, name = graph.node[0], graph.input[0].name
        self.program = Program(Operand(name, self.shape(name, CHANNELS_LAST)))
        self.values: dict[str, tuple[Operand, Order]] = {name: (self.program.input, CHANNELS_LAST)}

    def shape(self, name: str, order: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shapes[name][axis] for axis in order)

    def add(self, kind: str, *inputs: Operand, shape: Sequence[int] | None = None, **options: Any) -> Operand:
        """Append an operator. Its output is named after the node, whose name holds the layer's."""
        shape = np.broadcast_shapes(*(each.shape for each in inputs)) if shape is None else shape
        output = Operand(f"{self.node.output[0]};{len(self.program.operators)}", tuple(shape))
        self.program.operators.append(Operator(kind, list(inputs), output, options))
        return output

    def give(self, order: Sequence[int], kind: str, *inputs: Operand, **options: Any) -> None:
        """Append the operator that gives the node's output."""
        name = self.node.output[0]
        self.values[name] = self.add(kind, *inputs, shape=self.shape(name, order), **options), tuple(order)

    def get(self, name: str, order: Sequence[int]) -> Operand:
        """Return a value with its axes in this order."""
        missing = (1,) * (len(order) - len(self.shapes[name]))
        if name in self.constants:
            return _floats(self.constants[name].reshape(missing + self.shapes[name]).transpose(order))
        operand, held = self.values[name]
        if missing:
            raise self.refusal("on tensors of different ranks")
        if held == tuple(order):
            return operand
        return self.add("TRANSPOSE", operand, _integers([*map(held.index, order)]), shape=self.shape(name, order))

    def aligned(self, *names: str) -> tuple[Order, list[Operand]]:
        """Return values in one order of axes: that of the first which is not a constant."""
        order = next(self.values[name][1] for name in names if name in self.values)
        return order, [self.get(name, order) for name in names]

    def constant(self, name: str) -> Any:
        if name not in self.constants:
            raise self.refusal("with an input that is not a constant")
        return self.constants[name]

    def refusal(self, how: str) -> UnsupportedError:
        return UnsupportedError(f"the operator {self.node.op_type} {how} (at {self.node.output[0]})")

    def on_elementwise(self, *names: str) -> None:
        order, operands = self.aligned(*names)
        self.give(order, ELEMENTWISE[self.node.op_type], *operands)

    def on_div(self, x: str, divisor: str) -> None:
        order, (above, below) = self.aligned(x, divisor)
        if below.constant is None:
            self.give(order, "DIV", above, below)
        else:
            self.give(order, "MUL", above, _floats(1 / below.constant))

    def on_relu(self, x: str, kind: str = "RELU") -> None:
        (operand, order), last = self.values[x], self.program.operators[-1]
        if last.output is operand and last.kind.endswith("CONV_2D") and self.readers[x] == 1:
            last.options["fusedActivationFunction"] = getattr(ActivationFunctionType, kind)
            self.values[self.node.output[0]] = operand, order
        else:
            self.give(order, kind, operand)

    def on_clip(self, x: str, low: str = "", high: str = "") -> None:
        if low and high and (self.constant(low), self.constant(high)) == (0, 6):
            return self.on_relu(x, "RELU6")
        operand, order = self.values[x]
        for kind, limit in (("MAXIMUM", low), ("MINIMUM", high)):
            if limit:
                operand = self.add(kind, operand, self.get(limit, order))
        self.values[self.node.output[0]] = operand, order
        return None

    def on_leakyrelu(self, x: str, alpha: float) -> None:
        operand, order = self.values[x]
        self.give(order, "LEAKY_RELU", operand, alpha=alpha)

    def on_prelu(self, x: str, slopes: str) -> None:
        order, (operand, slope) = self.aligned(x, slopes)
        self.give(order, "PRELU", operand, _floats(np.squeeze(slope.constant, 0)))  # type: ignore[arg-type]

    def on_gelu(self, x: str, approximate: bytes = b"none") -> None:
        operand, order = self.values[x]
        self.give(order, "GELU", operand, approximate=approximate == b"tanh")

    def on_hardsigmoid(self, x: str, alpha: float, beta: float = 0.5) -> None:
        operand, order = self.values[x]
        line = self.add("ADD", self.add("MUL", operand, _floats([6 * alpha])), _floats([6 * beta]))
        self.give(order, "MUL", self.add("RELU6", line), _floats([1 / 6]))

    def on_elu(self, x: str, alpha: float = 1.0) -> None:
        """LiteRT's ELU has no alpha, so another than 1 is made up for afterwards."""
        operand, order = self.values[x]
        if alpha == 1:
            return self.give(order, "ELU", operand)
        curve = self.add("ELU", self.add("MINIMUM", operand, _floats([0])))
        return self.give(order, "ADD", self.add("RELU", operand), self.add("MUL", curve, _floats([alpha])))

    def on_mish(self, x: str) -> None:
        """Softplus is −log σ(−x), whose steps all have narrow ranges. Below the floor, the tanh is −1 anyway."""
        operand, order = self.values[x]
        negated = self.add("MUL", operand, _floats([-1]))
        floored = self.add("MAXIMUM", self.add("LOGISTIC", negated), _floats([1e-3]))
        self.give(order, "MUL", negated, self.add("TANH", self.add("LOG", floored)))

    def window(self, x: str, kernel: Sequence[int], fill: float, **node: Any) -> tuple[Operand, dict[str, int]]:
        """Return the input and the options of a sliding window. What LiteRT's SAME cannot say is padded beforehand."""
        operand, strides = self.get(x, CHANNELS_LAST), node.get("strides", (1, 1))
        spans = (np.array(kernel) - 1) * node.get("dilations", 1) + 1
        sides, wanted = np.array(self.shapes[x][2:]), np.array(self.shapes[self.node.output[0]][2:])
        needed = ((wanted - 1) * strides + spans - sides).clip(0)
        before = needed // 2 if node.get("auto_pad") == b"SAME_UPPER" else np.array(node.get("pads", (0, 0))[:2])
        after = (needed - before).clip(0)
        same = (before == needed // 2).all() and (wanted == -(-sides // strides)).all()
        if not same and (before + after).any():
            operand = self.padded(operand, [(0, 0), *zip(before, after, strict=True), (0, 0)], fill)
        return operand, {
            "padding": Padding.SAME if same else Padding.VALID,
            "strideH": strides[0],
            "strideW": strides[1],
        }

    def padded(self, operand: Operand, margins: Any, fill: float) -> Operand:
        shape = (operand.shape + np.sum(margins, axis=1)).tolist()
        if fill:
            return self.add("PADV2", operand, _integers(margins), _floats([fill]), shape=shape)
        return self.add("PAD", operand, _integers(margins), shape=shape)

    def on_conv(self, x: str, weights: str, biases: str = "", group: int = 1, **node: Any) -> None:
        weight = self.constant(weights)
        operand, options = self.window(x, weight.shape[2:], 0, **node)
        options["dilationHFactor"], options["dilationWFactor"] = node.get("dilations", (1, 1))
        bias = _floats(self.constant(biases) if biases else np.zeros(len(weight)))
        if group > 1 and weight.shape[1] == 1:
            kind, order, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", (1, 2, 3, 0), len(weight) // group
        else:
            kind, order = "CONV_2D", CHANNELS_LAST
        self.give(CHANNELS_LAST, kind, operand, self.get(weights, order), bias, **options)

    def on_batchnormalization(self, x: str, *names: str, epsilon: float = 1e-5, **_: Any) -> None:
        weight, bias, mean, variance = map(self.constant, names)
        scale = weight / np.sqrt(variance + epsilon)
        scaled = self.add("MUL", self.get(x, CHANNELS_LAST), _floats(scale))
        self.give(CHANNELS_LAST, "ADD", scaled, _floats(bias - mean * scale))

    def on_pool(self, x: str, kernel_shape: list[int], **node: Any) -> None:
        kind, fill = ("MAX_POOL_2D", -1e30) if self.node.op_type == "MaxPool" else ("AVERAGE_POOL_2D", 0)
        operand, options = self.window(x, kernel_shape, fill, **node)
        self.give(CHANNELS_LAST, kind, operand, filterHeight=kernel_shape[0], filterWidth=kernel_shape[1], **options)

    def on_pad(self, x: str, pads: str, fill: str = "", mode: bytes = b"constant") -> None:
        if mode != b"constant":
            raise self.refusal(f"in the mode {mode.decode()}")
        operand, order = self.values[x]
        margins = self.constant(pads).reshape(2, -1).T[list(order)]
        self.values[self.node.output[0]] = self.padded(operand, margins, self.constant(fill) if fill else 0), order

    def on_resize(self, x: str, *_: str, mode: bytes, coordinate_transformation_mode: bytes, **__: Any) -> None:
        if mode not in (b"nearest", b"linear"):
            raise self.refusal(f"in the mode {mode.decode()}")
        self.give(
            CHANNELS_LAST,
            "RESIZE_NEAREST_NEIGHBOR" if mode == b"nearest" else "RESIZE_BILINEAR",
            self.get(x, CHANNELS_LAST),
            _integers(self.shapes[self.node.output[0]][2:]),
            alignCorners=coordinate_transformation_mode == b"align_corners",
            halfPixelCenters=b"half_pixel" in coordinate_transformation_mode,
        )

    def on_concat(self, *names: str, axis: int) -> None:
        order, operands = self.aligned(*names)
        self.give(order, "CONCATENATION", *operands, axis=order.index(axis % len(order)))

    def cut(self, x: str, output: str, cuts: dict[int, slice]) -> None:
        operand, order = self.values[x]
        parts = [cuts.get(axis, cuts.get(axis - len(order), slice(None))) for axis in order]
        bounds = zip(*(part.indices(side) for part, side in zip(parts, operand.shape, strict=True)), strict=True)
        piece = self.add("STRIDED_SLICE", operand, *map(_integers, bounds), shape=self.shape(output, order))
        self.values[output] = piece, order

    def on_slice(self, x: str, *names: str) -> None:
        starts, ends, axes, *steps = (self.constant(name).tolist() for name in names)
        self.cut(x, self.node.output[0], dict(zip(axes, map(slice, starts, ends, *steps), strict=True)))

    def on_split(self, x: str, *_: str, axis: int = 0, **__: Any) -> None:
        start = 0
        for output in self.node.output:
            self.cut(x, output, {axis: slice(start, start := start + self.shapes[output][axis])})

    def on_transpose(self, x: str, perm: list[int]) -> None:
        operand, order = self.values[x]
        self.values[self.node.output[0]] = operand, tuple(map(perm.index, order))

    def on_identity(self, x: str) -> None:
        self.values[self.node.output[0]] = self.values[x]

    def on_reshape(self, x: str, *_: str, **__: Any) -> None:
        shape = self.shapes[self.node.output[0]]
        self.give(
            range(len(shape)), "RESHAPE", self.get(x, range(len(self.shapes[x]))), _integers(shape), newShape=shape
        )

    def on_softmax(self, x: str, axis: int = -1) -> None:
        held = self.values[x][1]
        order = sorted(held, key=lambda each: each == axis % len(held))
        self.give(order, "SOFTMAX", self.get(x, order), beta=1.0)

    def on_matmul(self, *names: str) -> None:
        order = range(len(self.shapes[self.node.output[0]]))
        self.give(order, "BATCH_MATMUL", *(self.get(name, order) for name in names))

    def on_reduce(self, x: str, listed: str = "", axes: Sequence[int] = (2, 3), keepdims: int = 1, **_: Any) -> None:
        order = self.values[x][1] if keepdims else tuple(range(len(self.shapes[x])))
        places = [order.index(axis % len(order)) for axis in (self.constant(listed) if listed else axes)]
        kind = "SUM" if self.node.op_type == "ReduceSum" else "MEAN"
        left = order if keepdims else range(len(order) - len(places))
        self.give(left, kind, self.get(x, order), _integers(places), keepDims=bool(keepdims))
