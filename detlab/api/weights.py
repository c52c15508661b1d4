"""What `weights` may be: a file, an address or a model in memory. It imports no torch, as every `--help` reads it."""

import hashlib
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute, write_bytes
from detlab.utils.remote_files import cache_root, local_file


@runtime_checkable
class Model(Protocol):
    """A detector, such as `detlab.load` returns, or a module that wraps one."""

    def modules(self) -> Any: ...


Weights = str | Path | Model
_folders: WeakKeyDictionary[Model, TemporaryDirectory[str]] = WeakKeyDictionary()


def save(model: Model, path: str | Path) -> Path:
    """Write a model as a weights file, with its network, activations and class names, and return the file's path."""
    from detlab.models.detector import Detector, detector_in
    from detlab.models.weights import save_weights

    detector, file = detector_in(model), absolute(path)
    if file.suffix.lower() != ".safetensors":
        raise DetlabError(f"{path}: detlab writes weights as safetensors. End the name with .safetensors.")
    ours, described = (
        {name: tensor.shape for name, tensor in each.state_dict().items()}
        for each in (detector, Detector(detector.spec.without_downloads()))
    )
    if changed := sorted(ours.items() ^ described.items()):
        raise DetlabError(
            f"The model could not be loaded again, since {changed[0][0]} is not as {detector.spec.source} describes "
            "it. Give it before fusing it, and make changes of its layers in its model file."
        )
    save_weights(file, detector)
    return file


def weights_file(weights: Weights) -> Path:
    """Return the file to read. A model is saved as it is now, in a temporary file that lasts as long as it does."""
    if isinstance(weights, str | os.PathLike):
        return local_file(weights)
    if not isinstance(weights, Model):
        raise DetlabError(
            f"weights is of the type {type(weights).__name__}. Give a file, or a model. A state dict can be loaded "
            "into one from `detlab.build_model`."
        )
    if weights not in _folders:
        _folders[weights] = TemporaryDirectory(prefix="detlab-")
    return save(weights, Path(_folders[weights].name, "model.safetensors"))


def with_kept_weights(options: dict[str, Any]) -> dict[str, Any]:
    """Replace a model among a run's options by a file in the cache, named by its content, so that it can resume."""
    if isinstance(options.get("model"), Model):
        raise DetlabError("model takes a name or a model file. Give a model in memory as weights.")
    if not isinstance(model := options.get("weights"), Model):
        return options
    content = weights_file(model).read_bytes()
    file = cache_root() / "weights" / hashlib.sha256(content).hexdigest()[:16] / "model.safetensors"
    write_bytes(file, content)
    return options | {"weights": file}
