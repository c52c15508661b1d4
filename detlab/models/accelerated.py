"""A copy of a detector that is rewritten for fast inference, and gives the same detections."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv
from detlab.models.detector import Detector
from detlab.models.heads.anchor_free import Detect, decode_boxes
from detlab.models.heads.base import cell_centres, per_cell
from detlab.models.sites import Site

IN_PLACE = nn.SiLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.ELU, nn.Mish
POINTWISE = (*IN_PLACE, nn.GELU, nn.PReLU)
ONE_DNN_ACTIVATIONS: dict[type, str] = {nn.SiLU: "swish", nn.ReLU: "relu", nn.Hardswish: "hardswish"}


class Candidates(NamedTuple):
    """The N anchors of a batch whose best score exceeds a threshold, image by image."""

    images: Tensor  # [N] the place of each one's image in the batch
    boxes: Tensor  # [N, 4] xyxy
    scores: Tensor  # [N, C]


def above(boxes: Tensor, scores: Tensor, conf: float) -> Candidates:
    """The candidates among dense `boxes` [B, A, 4] and `scores` [B, A, C]."""
    passed = (scores.amax(dim=-1) > conf).nonzero(as_tuple=True)
    return Candidates(passed[0], boxes[passed], scores[passed])


class AcceleratedDetector:
    """A detector whose BatchNorms are folded, whose activations run in place, and whose convolutions are `dtype`.

    The last convolutions and the decoding stay in fp32, since half precision would round boxes and scores visibly.
    """

    def __init__(self, model: Detector, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # Without tensor cores, cuDNN's kernels are for channels first, and it would transpose around each of them.
        plain_cuda = device.type == "cuda" and dtype == torch.float32
        self.layout = torch.contiguous_format if plain_cuda else torch.channels_last
        self.body = model.fused().to(device, memory_format=self.layout)  # type: ignore[call-overload]
        self.head = self.body.head
        self.branches = _sparse_branches(self.head) if device.type == "cpu" else None

        exact = {*self.head.outputs(), *(self.branches[0].modules() if self.branches else ())}
        one_dnn = device.type == "cpu" and dtype == torch.bfloat16 and _one_dnn_has_bf16()
        for module in list(self.body.modules()):
            if type(module) is Conv and type(_function_of(module)) in IN_PLACE:
                cast(Any, _function_of(module)).inplace = True
            if type(module) is Conv and one_dnn and module not in exact:
                module.forward = one_dnn_forward(module, dtype)  # type: ignore[method-assign, assignment]
            elif isinstance(module, nn.Conv2d) and dtype != torch.float32:
                if module in exact:
                    _run_in_fp32(module)
                else:
                    module.to(dtype)  # once, where autocast would do so for every batch
        self.body.model[-1] = nn.Identity()  # so that the body gives the head's feature maps

    def dense(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, A, 4] and scores [B, A, C] at every anchor."""
        with self._autocast():
            predictions = self.head(self.body(images.contiguous(memory_format=self.layout)))
        return self.head.decode(predictions)

    def candidates(self, images: Tensor, conf: float) -> Candidates:
        """On a CPU, the box branch runs only where a score exceeds `conf`. It is a fifth of a small model's work."""
        if not self.branches:
            return above(*self.dense(images), conf)
        box_branch, class_branch = self.branches
        with self._autocast():
            features = self.body(images.contiguous(memory_format=self.layout))
            logits = per_cell(class_branch, features)
        passed = logits.amax(dim=-1).sigmoid() > conf  # [B, A]
        masks = passed.split([x.shape[2] * x.shape[3] for x in features], dim=1)
        levels = torch.cat([torch.full((mask.shape[1],), level) for level, mask in enumerate(masks)])
        owners, anchors = passed.nonzero(as_tuple=True)
        box_logits = torch.empty(len(anchors), 4 * self.head.bins)
        for level, (layers, x, mask) in enumerate(zip(box_branch, features, masks, strict=True)):
            if mask.any():
                box_logits[levels[anchors] == level] = _branch_at(layers, x, mask.unflatten(1, x.shape[2:]))
        centres, strides = cell_centres(features, self.head.strides)
        boxes = decode_boxes(box_logits.unflatten(1, (4, -1)), centres[anchors], strides[anchors])
        return Candidates(owners, boxes, logits[owners, anchors].sigmoid())

    def _autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half, cache_enabled=False)


def one_dnn_forward(block: Conv, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A fused Conv as one call of oneDNN, by the operator that `torch.compile` uses for it.

    The bias and the activation then meet the sums while those are still fp32, which is faster and more exact.
    """
    conv, activation = block.conv, ONE_DNN_ACTIVATIONS.get(type(_function_of(block)), "none")
    weight, bias = conv.weight.to(dtype), cast(Tensor, conv.bias).clone()  # which stays fp32 when `conv` is cast
    arguments = weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups, activation

    def forward(x: Tensor) -> Tensor:
        y = torch.ops.mkldnn._convolution_pointwise(x.to(dtype), *arguments, [], "")
        return block.act(y) if activation == "none" else y

    return forward


def _one_dnn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _function_of(block: Conv) -> nn.Module:
    return block.act.function if isinstance(block.act, Site) else block.act


def _run_in_fp32(conv: nn.Conv2d) -> None:
    def forward(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return type(conv).forward(conv, x.float())

    conv.forward = forward  # type: ignore[assignment]


def _sparse_branches(head: nn.Module) -> tuple[nn.ModuleList, nn.ModuleList] | None:
    """The box and class branches of an anchor-free head, if its activations treat each cell alone."""
    if type(head) is not Detect:
        return None
    boxes, classes = (head.one2one_cv2, head.one2one_cv3) if head.nms_free else (head.cv2, head.cv3)
    pointwise = all(type(site.function) in POINTWISE for site in boxes.modules() if isinstance(site, Site))
    return (boxes, classes) if pointwise else None


def _branch_at(layers: Any, features: Tensor, mask: Tensor) -> Tensor:
    """Run two 3×3 Convs and a 1×1 convolution only at the K cells of `mask` [B, H, W], which gives [K, out]."""
    first, second, last = layers
    neighbours = F.max_pool2d(mask.float(), 3, stride=1, padding=1).bool()
    hidden = torch.zeros(*mask.shape, first.conv.out_channels)
    hidden[neighbours] = _conv_at(first, features.permute(0, 2, 3, 1), neighbours)
    return F.linear(_conv_at(second, hidden, mask), last.weight.flatten(1), last.bias)


def _conv_at(block: Conv, features: Tensor, mask: Tensor) -> Tensor:
    """Run a fused 3×3 Conv on K patches of `features` [B, H, W, C] as a matrix product, giving fp32 [K, out]."""
    patches = F.pad(features, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)[mask]
    weight = block.conv.weight.permute(0, 2, 3, 1).flatten(1)
    return block.act(F.linear(patches.flatten(1).float(), weight, block.conv.bias))
