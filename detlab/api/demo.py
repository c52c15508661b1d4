"""`detlab demo`: a whole study that needs no download."""

from pathlib import Path

from detlab.ablation.runner import Queued
from detlab.ablation.study_folder import read_record
from detlab.ablation.summary import StudyResult
from detlab.api.ablation import ablate
from detlab.data.demo import write_shapes
from detlab.utils.errors import DetlabError
from detlab.utils.folders import new_folder

IMAGES, SIZE, EPOCHS, SEEDS = 208, 96, 5, 3


def demo(out: str | Path | None = None) -> StudyResult | Queued:
    """Compare SiLU, LeakyReLU and Hardswish in YOLOv8n, on generated shapes. The demo in `out` is continued."""
    folder = Path(out) if out else new_folder("demo")
    read_record(folder)  # which refuses a folder that holds something else
    data = folder / "shapes" / "data.yaml"
    try:
        if not data.is_file():
            write_shapes(data.parent, train=IMAGES, size=SIZE)
    except OSError as error:
        raise DetlabError(f"{data.parent}: cannot be written: {error.strerror}. Give another --out.") from error
    return ablate("activations", seeds=SEEDS, data=data, imgsz=SIZE, epochs=EPOCHS, out=folder)
