"""A float program made integer from input to output, by LiteRT's 8-bit scheme (Jacob et al., arXiv 1712.05877)."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from detlab.deploy.formats import UnsupportedError
from detlab.deploy.formats.litert.program import Operand, Operator, Program

Ranges = dict[Operand, NDArray[np.floating]]  # [N, 2] the least and the greatest value in each of N images
FIXED = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}  # scale and zero point
KEEP_THE_SCALE = {
    *("CONCATENATION", "STRIDED_SLICE", "RESHAPE", "TRANSPOSE", "PAD", "PADV2", "MAXIMUM", "MINIMUM"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"),
}
LEAST_RANGE = 1 / 16  # kernels refuse scales that lie far apart, as an untrained network's would
# No steps are spent below these inputs, which all give the same output. For a sigmoid that is 0 in 8 bits.
FLAT_BELOW = {"HARD_SWISH": -3.0, "LOGISTIC": -6.3}
LEAST_LOGIT = -9.0  # of the raw scores: far below any threshold


def make_integer(program: Program, ranges: Ranges) -> None:
    if any(operator.kind == "DIV" for operator in program.operators):
        raise UnsupportedError("the operator Div in INT8")
    wanted = _wanted_ranges(program, ranges)
    _rescale_fixed_outputs(program, wanted)
    for group in _sharing_a_scale(program):
        low, high = np.transpose([wanted[operand] for operand in group if operand in wanted])
        _set_scale(group, low.min(), high.max())
    for operator in program.operators:
        if operator.kind in FIXED:
            scale, operator.output.zero = FIXED[operator.kind]
            operator.output.scale = np.array(scale)
        if operator.kind.endswith("CONV_2D"):
            _quantise_weights(operator)
        for operand in filter(_is_float, operator.inputs):
            if operand.constant is not None:
                if operand.scale is None:
                    _set_scale([operand], operand.constant.min(), operand.constant.max())
                operand.constant = _rounded(operand.constant / operand.scale + operand.zero, np.int8)


def _wanted_ranges(program: Program, ranges: Ranges) -> dict[Operand, tuple[float, float]]:
    """A range is the mean of each image's, so that one odd image does not coarsen it. Outputs are never cut off."""
    wanted = {operand: tuple(seen.mean(axis=0)) for operand, seen in ranges.items()} | {program.input: (0, 1)}
    for output in program.outputs:
        low = ranges[output].min()
        wanted[output] = max(low, LEAST_LOGIT) if output.name.startswith("scores") else low, ranges[output].max()
    readers = defaultdict(list)
    for operator in program.operators:
        for operand in operator.inputs:
            readers[operand].append(operator)
    for operand, (first, *others) in readers.items():
        only_gated = all(other.kind == "MUL" and first.output in other.inputs for other in others)  # as in SiLU
        if first.kind in FLAT_BELOW and only_gated:
            wanted[operand] = max(wanted[operand][0], FLAT_BELOW[first.kind]), wanted[operand][1]
    return wanted


def _rescale_fixed_outputs(program: Program, wanted: dict[Operand, tuple[float, float]]) -> None:
    """Where an output whose scale is fixed would have to share another's, put a change of scale after it."""
    sharing = {operand for each in program.operators if each.kind in KEEP_THE_SCALE for operand in each.inputs}
    for operator in list(program.operators):
        if operator.kind in FIXED and (output := operator.output) in sharing:
            operator.output = Operand(f"{output.name};fixed", output.shape)
            wanted[operator.output] = wanted[output]
            after = program.operators.index(operator) + 1
            program.operators.insert(after, Operator("QUANTIZE", [operator.output], output))


def _sharing_a_scale(program: Program) -> set[frozenset[Operand]]:
    groups = {program.input: frozenset([program.input])}
    for operator in program.operators:
        inputs = filter(_is_float, operator.inputs) if operator.kind in KEEP_THE_SCALE else ()
        group = frozenset([operator.output]).union(*(groups.get(operand, [operand]) for operand in inputs))
        groups |= dict.fromkeys(group, group)
    return set(groups.values())


def _is_float(operand: Operand) -> bool:
    return operand.constant is None or operand.constant.dtype == np.float32


def _set_scale(operands: Iterable[Operand], low: float, high: float) -> None:
    low, high = min(float(low), 0), max(float(high), 0)
    scale = max(high - low, LEAST_RANGE) / 255
    for operand in operands:
        operand.scale, operand.zero = np.array(scale, np.float32), round(-128 - low / scale)


def _quantise_weights(convolution: Operator) -> None:
    """Give each channel its own scale, which is large enough for its bias to fit 32 bits."""
    (x, weight, bias), axis = convolution.inputs, 0 if convolution.kind == "CONV_2D" else 3
    assert weight.constant is not None and bias.constant is not None and x.scale is not None
    largest = np.abs(weight.constant).max(axis=tuple({0, 1, 2, 3} - {axis}), keepdims=True)
    for_bias = np.abs(bias.constant).reshape(largest.shape) / x.scale / 2**30
    weight.scale, weight.axis = np.maximum(largest / 127, for_bias).clip(1e-7), axis
    bias.scale = weight.scale.ravel() * x.scale
    weight.constant = _rounded(weight.constant / weight.scale, np.int8)
    bias.constant = _rounded(bias.constant / bias.scale, np.int32)


def _rounded(values: NDArray[np.floating], kind: type[np.integer]) -> NDArray[np.integer]:
    return np.rint(values).clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
