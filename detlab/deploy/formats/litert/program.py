"""A list of LiteRT's operators, and the FlatBuffer that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

ALIGNMENT = 16  # bytes, that the schema asks of each buffer
OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "MEAN": "Reducer",
    "SUM": "Reducer",
}  # the others' options are named after them


@dataclass(eq=False)
class Operand:
    name: str
    shape: tuple[int, ...]
    constant: NDArray[Any] | None = None
    scale: NDArray[Any] | None = None  # of an integer: one for all, or one for each channel along `axis`
    zero: int = 0
    axis: int = 0


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Operand]
    output: Operand
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Program:
    input: Operand
    operators: list[Operator] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)

    def serialised(self, outputs: Sequence[Operand] = ()) -> bytes:
        """Return the content of a .tflite file, which gives `outputs` or else the program's own."""
        outputs = outputs or self.outputs
        used = dict.fromkeys(each for operator in self.operators for each in (*operator.inputs, operator.output))
        index = {operand: place for place, operand in enumerate(used)}
        kinds = list(dict.fromkeys(operator.kind for operator in self.operators))
        graph = schema.SubGraphT(
            name="main",
            tensors=[_tensor(operand, buffer=place + 1) for operand, place in index.items()],
            inputs=[index[self.input]],
            outputs=[index[operand] for operand in outputs],
            operators=[_operator(operator, kinds.index(operator.kind), index) for operator in self.operators],
        )
        ends = ([schema.TensorMapT(each.name, index[each]) for each in end] for end in ([self.input], outputs))
        codes = (getattr(schema.BuiltinOperator, kind) for kind in kinds)
        model = schema.ModelT(
            version=3,
            operatorCodes=[schema.OperatorCodeT(min(code, 127), builtinCode=code) for code in codes],
            subgraphs=[graph],
            buffers=[_AlignedBuffer(), *(_AlignedBuffer(_bytes(operand)) for operand in used)],
            signatureDefs=[schema.SignatureDefT(*ends, signatureKey="serving_default")],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:  # noqa: N802
        if self.data is not None:
            builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


def _bytes(operand: Operand) -> NDArray[np.uint8] | None:
    return None if operand.constant is None else np.frombuffer(operand.constant.tobytes(), np.uint8)


def _tensor(operand: Operand, buffer: int) -> schema.TensorT:
    tensor = schema.TensorT(name=operand.name, shape=list(operand.shape), buffer=buffer)
    if operand.scale is not None:
        tensor.type = schema.TensorType.INT8
        tensor.quantization = schema.QuantizationParametersT(
            scale=operand.scale.ravel().tolist(),
            zeroPoint=[operand.zero] * operand.scale.size,
            quantizedDimension=operand.axis,
        )
    if operand.constant is not None:
        tensor.type = getattr(schema.TensorType, operand.constant.dtype.name.upper())
    return tensor


def _operator(operator: Operator, code: int, index: dict[Operand, int]) -> schema.OperatorT:
    entry = schema.OperatorT(code, [index[operand] for operand in operator.inputs], [index[operator.output]])
    name = OPTIONS.get(operator.kind, operator.kind.title().replace("_", "")) + "Options"
    if hasattr(schema.BuiltinOptions, name):
        entry.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        entry.builtinOptions = getattr(schema, f"{name}T")(**operator.options)
    return entry
