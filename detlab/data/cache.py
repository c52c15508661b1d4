"""Results that depend only on some files' content, kept outside the dataset until one of those files changes."""

import functools
import hashlib
import os
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from detlab.data.images import MAX_BYTES
from detlab.data.problems import Finding
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic, read_bytes
from detlab.utils.remote_files import cache_root
from detlab.utils.threads import in_threads

FEWEST_FILES, FEWEST_BYTES = 1000, 2**24  # with less of both, reading is as quick as the cache
SETTLING_SECONDS = 2  # the coarsest file clock in use. A file this new could change again and keep its time.
UNUSED_DAYS = 30
FILES_A_TASK = 256
SHORT_DIGEST = "<u4"  # after training on all of COCO, one new image in 18,000 is mistaken for a known one


class Reading(Protocol):
    """A dataclass of arrays and plain values."""

    @property
    def faults(self) -> list[Finding]: ...


Result = TypeVar("Result", bound=Reading)


def cache_folder() -> Path:
    return cache_root() / "data"


def cached(kind: type[Result], name: str, paths: Sequence[str], compute: Callable[[], Result]) -> Result:
    """The result of `compute`, which reads nothing but `paths`. `name` tells computations apart.

    A result with faults is not kept, since a read can fail once and then work. A cache that is damaged or cannot
    be written only costs time.
    """
    states = _states(paths)
    if len(paths) < FEWEST_FILES and states[:, 0].sum() < FEWEST_BYTES:
        return compute()
    settled = states[:, 1:3].max() < time.time_ns() - SETTLING_SECONDS * 10**9
    entry = cache_folder() / f"{_digest(os.fsencode(chr(0).join([name, *paths]))).hex()}.npz"
    stamp = _digest(_code_version() + states.tobytes())

    with suppress(Exception):  # damage can make the zip reader raise anything
        return _load(entry, stamp, kind)
    result = compute()
    if settled and not result.faults:
        with suppress(DetlabError, OSError):
            _store(entry, stamp, result)
    return result


@dataclass(frozen=True)
class _Digests:
    values: np.ndarray
    faults: list[Finding] = field(default_factory=list)


def file_digests(paths: Sequence[str]) -> NDArray[np.uint64]:
    """Return [N] the first 8 bytes of each file's SHA-256."""

    def digests_from(start: int) -> bytes:
        files = map(Path, paths[start : start + FILES_A_TASK])
        return b"".join(_digest(read_bytes(file, limit=MAX_BYTES))[:8] for file in files)

    def compute() -> _Digests:
        return _Digests(np.frombuffer(b"".join(in_threads(digests_from, range(0, len(paths), FILES_A_TASK))), "<u8"))

    return cached(_Digests, "digests", paths, compute).values


def _states(paths: Sequence[str]) -> np.ndarray:
    """[N, 4] size, time of writing, time of any change (which no program can set back) and inode."""
    states = array("q")
    for path in paths:
        try:
            state = os.stat(path)  # noqa: PTH116
            states.extend((state.st_size, state.st_mtime_ns % 2**63, state.st_ctime_ns, state.st_ino % 2**63))
        except (OSError, ValueError):
            states.extend((0, 0, 0, 0))
    return np.asarray(states).reshape(-1, 4)


@functools.cache
def _code_version() -> bytes:
    return _digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _load(entry: Path, stamp: bytes, kind: type[Result]) -> Result:
    """An entry is a zip file, whose checksums guard it: the arrays, and the rest of the result under its stamp."""
    with entry.open("rb") as file, np.load(file) as kept:
        result = msgspec.msgpack.decode(kept[stamp.hex()].data, type=kind, dec_hook=lambda _, name: kept[name])
    with suppress(OSError):
        entry.touch()
    return result


def _store(entry: Path, stamp: bytes, result: Reading) -> None:
    arrays: dict[str, Any] = {}

    def set_aside(value: np.ndarray) -> str:
        arrays[name := str(len(arrays))] = value
        return name

    arrays[stamp.hex()] = np.frombuffer(msgspec.msgpack.encode(result, enc_hook=set_aside), np.uint8)
    with atomic(entry) as temporary:
        np.savez(temporary, **arrays)
    for other in cache_folder().glob("*.npz"):
        if other.stat().st_mtime < time.time() - UNUSED_DAYS * 86400:
            other.unlink()
