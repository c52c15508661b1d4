"""Finding the file and the scale that a model's name stands for."""

import re
from pathlib import Path

from detlab.cfg.shipped import shipped
from detlab.cfg.yaml_files import read_yaml
from detlab.models.detector import Detector
from detlab.models.dialects import ambiguities, is_foreign, translate
from detlab.models.plugins import load_plugins
from detlab.models.spec import ModelSpec, resolve
from detlab.utils.console import log
from detlab.utils.errors import DetlabError, suggest

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth")
STANDARD_NAME = re.compile(r"(yolov?\d+)([nsmblx])((?:[-_].*)?)")  # family, scale, variant


def load_spec(model: str | Path, scale: str | None = None) -> ModelSpec:
    """Load the spec of a shipped name (`yolov8n`) or a YAML file. `yolov8s-p2.yaml` also finds `yolov8-p2.yaml`."""
    path = Path(model)
    if path.suffix.lower() in WEIGHT_SUFFIXES:
        raise DetlabError(f"{model} holds weights, not a model's YAML. Pass it as --weights.")
    name = path.stem if path.suffix.lower() in (".yaml", ".yml") else path.name
    standard = STANDARD_NAME.fullmatch(name)
    names = [name, standard[1] + standard[3]] if standard else [name]

    candidates = [path.with_name(stem + path.name.removeprefix(name)) for stem in names if stem]
    if path.parent == Path():
        candidates += [file for stem in names if (file := shipped("models").get(stem))]
    found = next((file for file in candidates if file.is_file()), None)
    if found is None:
        raise DetlabError(f"'{model}' is neither a model file nor a shipped model. {suggest(name, shipped_models())}")

    document = read_yaml(found)
    if scale is None and standard and document.get("scales"):
        scale = standard[2]
    if is_foreign(document):
        if standard:  # Ultralytics applies its rules for the letter even to a file without scales
            document["scale"] = standard[2]
        spec = resolve(translate(document, str(model), scale), str(model))
        for note in ambiguities(spec):
            log.warning(f"{model}: {note}")
        return spec
    return resolve(document, str(model), scale)


def shipped_models() -> list[str]:
    """List every shipped model's name, with its scale."""
    names = []
    for name, file in shipped("models").items():
        family, dash, variant = name.partition("-")
        names += [family + scale + dash + variant for scale in read_yaml(file).get("scales", [""])]
    return names


def build_model(
    model: str | Path, *, scale: str | None = None, act: str | None = None, nc: int | None = None, seed: int = 0
) -> Detector:
    """Build a detector from a shipped name or a model YAML, with the activations `act` and `nc` classes."""
    load_plugins()
    return Detector(load_spec(model, scale).changed(act=act, classes=nc), seed)
