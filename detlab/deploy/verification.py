"""The proof that an exported file computes what its model does."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from detlab.deploy.runtime import OnnxNetwork
from detlab.models.detector import Detector
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import torch_seeded

LIMITS = 0.1, 0.001  # in pixels and in score; a trained model stays a hundred times below them
ROUNDING_ROOM = 10
Dense = tuple[Tensor, Tensor]  # boxes [B, A, 4] and scores [B, A, C]


@torch.inference_mode()
def verify(network: OnnxNetwork, model: Detector) -> tuple[float, float]:
    """The largest differences of boxes and of scores, or an error if rounding cannot explain them.

    A dynamic file is tried at a batch and a shape that it was not traced at. A barely trained network magnifies
    rounding, so beyond the limits the measure is how far PyTorch's own fp32 is from its fp64.
    """
    header = network.header
    shape = (2, header.imgsz + header.stride, 2 * header.stride) if header.dynamic else (1, header.imgsz, header.imgsz)
    with torch_seeded("export"):
        images = F.interpolate(torch.rand(shape[0], 3, 12, 12), shape[1:], mode="bilinear")
    try:
        outputs = network(images)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        remedy = "Try it without --dynamic." if header.dynamic else "Try another --opset."
        raise DetlabError(f"The export of {model.spec.source} fails in ONNX Runtime ({error}). {remedy}") from error
    expected = model.decode(model(images))
    errors = _best_rows_errors(outputs, expected) if header.best_only else _errors(outputs, expected)

    limits = torch.tensor(LIMITS)
    if not (errors <= limits).all():
        precise = copy.deepcopy(model).double()
        limits = limits.maximum(ROUNDING_ROOM * _errors(expected, precise.decode(precise(images.double()))))
    box_error, score_error = errors.tolist()
    if not (errors <= limits).all():
        raise DetlabError(
            f"{model.spec.source} was not exported: ONNX Runtime's results differ from PyTorch's by {box_error:.3g} "
            f"pixels and {score_error:.3g} in score. Look for weights that are not finite, and for a block or an "
            "activation of your own that branches on its input's values or size."
        )
    return box_error, score_error


def _errors(given: Dense, expected: Dense) -> Tensor:
    """[2] the largest of the boxes and of the scores."""
    return torch.stack([(ours - theirs).abs().max() for ours, theirs in zip(given, expected, strict=True)])


def _best_rows_errors(given: Dense, expected: Dense) -> Tensor:
    """Scores that nearly tie may come in either order, so each row's box is compared with the nearest."""
    (boxes, scores), (all_boxes, all_scores) = given, expected
    nearest = all_boxes.take_along_dim(torch.cdist(boxes, all_boxes, p=math.inf).argmin(dim=-1, keepdim=True), dim=1)
    return _errors((boxes, scores.amax(dim=-1)), (nearest, all_scores.flatten(1).topk(scores.shape[1]).values))
