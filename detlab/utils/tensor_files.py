"""Safetensors files with a JSON header that names a format and its version."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from detlab.utils.errors import DetlabError
from detlab.utils.files import to_json, write_bytes

KEY = "detlab"  # one key only: safetensors writes several in no fixed order, and equal runs should give equal bytes


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write tensors with a checksum and a `header`, which holds `format`, `version` and any other plain values."""
    plain = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    write_bytes(path, save(plain, {KEY: to_json({**header, "digest": digest(plain)}, indent=-1).decode()}))


def read_tensors(path: Path, kind: str, *, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and the header of a file in the format `kind`, of at most `version`."""
    if not path.is_file():
        fault = "is a folder" if path.is_dir() else "no such file"
        raise DetlabError(f"{path}: {fault}. Expected detlab {kind}, in a .safetensors file.")
    try:
        with safe_open(path, framework="pt") as file:
            header = msgspec.json.decode((file.metadata() or {}).get(KEY, "{}"), type=dict[str, Any])
            if header.get("format") != kind:
                raise DetlabError(f"{path}: holds {header.get('format', 'tensors of another program')}, not {kind}.")
            if header.get("version") not in range(1, version + 1):
                raise DetlabError(f"{path}: {kind} of version {header.get('version')} needs a newer detlab. Upgrade.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, msgspec.DecodeError) as error:
        raise DetlabError(f"{path}: damaged, cut short, or not a safetensors file ({error}).") from error
    if header.pop("digest", None) != digest(tensors):
        raise DetlabError(f"{path}: damaged: its tensors are not those that were saved. Copy it again.")
    return tensors, header


def digest(tensors: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for name in sorted(tensors):
        hashed.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
