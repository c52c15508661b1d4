"""Reading users' files within a limit, and writing ours so that a crash never leaves half of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from detlab.utils.errors import DetlabError

Content = TypeVar("Content")


def absolute(path: Path | str) -> Path:
    """Make a path absolute without following links, since a file's name and its neighbours have meaning."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def read_bytes(path: Path, *, limit: int) -> bytes:
    """Read a file of at most `limit` bytes."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise DetlabError(f"{path}: {size / 2**20:,.1f} MiB is over the limit of {limit / 2**20:,.0f} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise DetlabError(f"{path}: cannot be read: {error.strerror}.") from error


def read_json(path: Path, kind: type[Content]) -> Content | None:
    """Read one of detlab's own JSON files, or return None if it is not there."""
    if not path.is_file():
        return None
    try:
        return msgspec.json.decode(read_bytes(path, limit=2**28), type=kind, dec_hook=lambda _, text: Path(text))
    except msgspec.DecodeError as error:
        raise DetlabError(f"{path}: damaged, or written by another version of detlab ({error}).") from error


def refuse_foreign(path: Path, is_ours: Callable[[bytes], bool]) -> None:
    """Raise an error if writing `path` would replace a file whose content detlab did not write."""
    if os.path.lexists(path) and not (path.is_file() and is_ours(read_bytes(path, limit=2**31))):
        raise DetlabError(f"{path} exists, and is not as detlab wrote it, so it is not replaced. Give another name.")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` once it is wholly on disk."""
    temporary = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise DetlabError(f"{path}: cannot be written: {error.strerror}.") from error


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def write_json(path: Path, value: object, *, indent: int = 2) -> None:
    """Write plain values and dataclasses; paths become text and NaN becomes null. An indent of -1 packs it."""
    write_bytes(path, to_json(value, indent=indent) + b"\n")


def to_json(value: object, *, indent: int = 2) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=os.fspath), indent=indent)
