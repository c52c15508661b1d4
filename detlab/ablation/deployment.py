"""A study on a target: each run is exported and scored as the target would run it, and the arms are compared again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detlab.ablation.comparison import Arm
from detlab.ablation.study import Study
from detlab.deploy.pricing import TargetCost, deployed
from detlab.deploy.targets import Target, find_target
from detlab.evaluation.coco_files import detections_as_coco
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.training.plan import Plan
from detlab.utils.files import write_json


@dataclass(frozen=True)
class ArmsOnTarget:
    target: str
    int8: bool
    label: str
    arms: tuple[Arm, ...]  # as they compare when they are deployed
    costs: dict[str, TargetCost]  # by arm


def targets_of(study: Study) -> tuple[Target, ...]:
    """Return where the study's runs are deployed. The last decides, and with `int8` its fp32 form comes before it."""
    if not (study.target or study.int8):
        return ()
    targets = (find_target(study.target or "onnxruntime", int8=int8) for int8 in (False, study.int8))
    return tuple({target.label: target for target in targets}.values())


def detections_file(target: Target) -> str:
    """Name the file, in a run's folder, of its detections on a target. Targets that take the same file share it."""
    return f"{Path(target.file).stem}.predictions.json"


def deploy_run(model: Detector, plan: Plan, folder: Path, targets: Sequence[Target]) -> None:
    """Write the model as each target takes it, and its detections on the validation images."""
    imgsz, splits = plan.settings.imgsz, plan.data.splits
    for target in (target for target in targets if not (folder / detections_file(target)).is_file()):
        network, validator = deployed(model, target, imgsz, splits["train"]), Validator(splits["val"], imgsz)
        network.write(folder / target.file)
        found = detections_as_coco(validator.truth, validator.detections(network))
        write_json(folder / detections_file(target), found, indent=-1)
