"""Each arm as ONNX Runtime runs it, in fp32 and in INT8. This needs the extra `export`."""

from dataclasses import dataclass
from pathlib import Path

from detlab.evaluation.inference import Network
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.training.plan import Plan


@dataclass(frozen=True)
class OnnxScores:
    """The mAP50-95 of a run's two files. Both take square images, so they differ by quantisation alone."""

    fp32: float | None
    int8: float | None


def onnx_networks(model: Detector, plan: Plan, folder: Path, *, calibrated: bool = True) -> tuple[Network, Network]:
    """Write the fp32 and the INT8 file. For timing alone, one image calibrates well enough."""
    from detlab.deploy.export import export_onnx
    from detlab.deploy.quantise import CALIBRATION_IMAGES, quantise
    from detlab.deploy.runtime import OnnxNetwork

    fp32, int8 = folder / "model.onnx", folder / "model-int8.onnx"
    export_onnx(model, fp32, int(plan.settings.imgsz))
    quantise(fp32, int8, plan.data.splits["train"], CALIBRATION_IMAGES if calibrated else 1)
    return OnnxNetwork(fp32), OnnxNetwork(int8)


def score_onnx(model: Detector, plan: Plan, folder: Path) -> OnnxScores:
    validator = Validator(plan.data.splits["val"], int(plan.settings.imgsz), keep=True)
    networks = onnx_networks(model, plan, folder)
    return OnnxScores(*(score(validator.truth, validator.detections(each)).mAP for each in networks))
