"""Carrying users' activations, blocks, losses and optimizers to another process, wherever they were registered."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cloudpickle

from detlab.models.activations import ACTIVATIONS
from detlab.models.blocks.registry import BLOCKS
from detlab.models.losses.registry import LOSSES
from detlab.models.plugins import load_plugins, loaded_plugin_files
from detlab.training.torch_optimizers import OPTIMIZER_REGISTRY
from detlab.utils.errors import DetlabError

REGISTRIES = ACTIVATIONS, BLOCKS, LOSSES, OPTIMIZER_REGISTRY


@dataclass(frozen=True)
class Registrations:
    search_path: list[str]
    files: list[Path]
    registries: bytes  # with the code of what a script or a notebook defined

    @classmethod
    def of_this_process(cls) -> Self:
        try:
            registries = cloudpickle.dumps([vars(registry) for registry in REGISTRIES])
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise DetlabError(
                f"A registered activation, block, loss or optimizer cannot be sent to other processes ({error}). "
                "Put it in a file of its own, and give that as a plug-in."
            ) from error
        return cls([str(Path(entry).resolve()) for entry in sys.path], loaded_plugin_files(), registries)

    def install(self) -> None:
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        load_plugins(self.files)
        for registry, content in zip(REGISTRIES, pickle.loads(self.registries), strict=True):
            vars(registry).update(content)
