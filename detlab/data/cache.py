"""Results that depend only on some files' content, kept outside the dataset until one of those files changes."""

import functools
import hashlib
import io
import os
import time
import zlib
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from platformdirs import user_cache_path

from detlab.data.problems import Finding
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic

FEWEST_FILES, FEWEST_BYTES = 1000, 2**24  # with less of both, reading is as quick as the cache
SETTLING_SECONDS = 2  # the coarsest file clock in use. A file this new could change again and keep its time.
UNUSED_DAYS = 30


class Reading(Protocol):
    """A dataclass of arrays and plain values."""

    @property
    def faults(self) -> list[Finding]: ...


Result = TypeVar("Result", bound=Reading)


def cache_folder() -> Path:
    return Path(os.environ.get("DETLAB_CACHE") or user_cache_path("detlab")) / "data"


def cached(kind: type[Result], name: str, paths: Sequence[str], compute: Callable[[], Result]) -> Result:
    """The result of `compute`, which reads nothing but `paths`. `name` tells computations apart.

    A result with faults is not kept, since a read can fail once and then work. A cache that is damaged or cannot
    be written only costs time.
    """
    states = _states(paths)
    if len(paths) < FEWEST_FILES and states[:, 0].sum() < FEWEST_BYTES:
        return compute()
    settled = states[:, 1:3].max() < time.time_ns() - SETTLING_SECONDS * 10**9
    entry = cache_folder() / f"{_digest(os.fsencode(chr(0).join([name, *paths]))).hex()}.msgpack"
    stamp = _digest(_code_version() + states.tobytes())

    if packed := _load(entry, stamp):
        return msgspec.msgpack.decode(packed, type=kind, dec_hook=lambda _, saved: np.load(io.BytesIO(saved)))
    result = compute()
    if settled and not result.faults:
        with suppress(DetlabError, OSError):
            _store(entry, stamp, msgspec.msgpack.encode(result, enc_hook=_save_array))
    return result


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


def _save_array(value: Any) -> memoryview:
    np.save(saved := io.BytesIO(), value, allow_pickle=False)
    return saved.getbuffer()


def _load(entry: Path, stamp: bytes) -> bytes | None:
    """An entry is a stamp, a checksum, and the packed result."""
    with suppress(OSError), entry.open("rb", buffering=0) as file:
        if file.read(len(stamp)) == stamp:
            checksum, packed = file.read(4), file.read()
            if checksum == zlib.crc32(packed).to_bytes(4):
                with suppress(OSError):
                    entry.touch()
                return packed
    return None


def _store(entry: Path, stamp: bytes, packed: bytes) -> None:
    with atomic(entry) as temporary, temporary.open("wb") as file:
        file.writelines([stamp, zlib.crc32(packed).to_bytes(4), packed])
    for other in cache_folder().glob("*.msgpack"):
        if other.stat().st_mtime < time.time() - UNUSED_DAYS * 86400:
            other.unlink()
