"""An exported model as a network, and its files.

The last of a model's files holds its header as JSON, and ends with a checksum of them all. Each runtime passes over
what follows its own data, and in an ONNX file both are metadata.
"""

import json
import math
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from detlab.deploy.formats import FORMATS, Contents, ExportFormat, format_of
from detlab.deploy.layouts import BEST_ROWS, HEADER_KEY, MARK, ExportHeader
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic, read_bytes, refuse_foreign

MAX_BYTES = 2**31  # of a protocol buffer, and of a FlatBuffer
TRAILER_BYTES = 38
HEADER_START = b'{"version":'
Run = Callable[[Tensor], tuple[Tensor, Tensor]]


class FittedNetwork:
    """Gives `run` its images at the size that a header asks for."""

    device = torch.device("cpu")

    def __init__(self, header: ExportHeader, name: str, run: Run) -> None:
        self.header, self.name, self.run = header, name, run
        self.classes, self.class_names, self.nms_free = header.classes, header.class_names, header.nms_free
        self.imgsz: int | None = header.imgsz
        self.pixel_range, self.tile, self.confidence = header.pixel_range, header.tile, header.confidence

    def padded_size(self, width: int, height: int) -> tuple[int, int]:
        """An image that overhangs a rectangle's short side is padded to its proportions, and shrunk when it is run."""
        (rows, columns), stride = self.header.shape, self.header.stride
        if self.header.dynamic:
            return width + -width % stride, height + -height % stride
        if max(width, height) > self.header.imgsz:
            raise DetlabError(
                f"{self.name} takes {rows} × {columns} pixels only. Leave --imgsz out, or export again for that size."
            )
        return max(columns, width, math.ceil(height * columns / rows)), max(
            rows, height, math.ceil(width * rows / columns)
        )

    def fitted(self, images: Tensor) -> Tensor:
        if self.header.dynamic or images.shape[2:] == self.header.shape:
            return images
        return F.interpolate(images, self.header.shape, mode="bilinear", antialias=True)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.run(fitted := self.fitted(images))
        return boxes * torch.tensor([images.shape[axis] / fitted.shape[axis] for axis in (3, 2, 3, 2)]), scores


class ExportedNetwork(FittedNetwork):
    """The contents of a model's files, run on `threads` threads or on as many as PyTorch uses."""

    def __init__(self, format: ExportFormat, contents: Contents, name: str, threads: int | None = None) -> None:
        self.format, self.contents, self.threads = format, contents, threads
        runner, (trailer, expected) = format.toolchain().Runner, _trailers(contents)
        if trailer != expected and trailer[:-8] == expected[:-8]:  # a tool that rewrites a file changes its length too
            raise DetlabError(f"{name}: damaged: its content is not what was exported. Copy or export it again.")
        super().__init__(_read_header(contents[-1], name), name, self._run)
        self.most_objects = BEST_ROWS if self.header.best_only else None
        try:
            self.session = runner(contents, threads or torch.get_num_threads())
        except Exception as error:  # the runtimes' errors share no narrower base class
            reason = " ".join(str(error).split())
            raise DetlabError(f"{name}: {format.runtime} cannot load it ({reason}). Export it again.") from error

    @classmethod
    def of(cls, format: ExportFormat, contents: Contents, header: ExportHeader, name: str, threads: int | None) -> Self:
        """Complete what a toolchain gave with the header and the checksum."""
        *others, last = contents
        if format.name != "onnx":
            last += b"\n%b\n" % header.model_dump_json().encode()
        return cls(format, (*others, last + _checksum_trailer(b"".join([*others, last]))), name, threads)

    def write(self, path: Path) -> None:
        with ExitStack() as stack:  # no file gets its name before all are written
            for file, content in zip(self.format.paths(path), self.contents, strict=True):
                stack.enter_context(atomic(file)).write_bytes(content)

    def _run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        batches = [images] if self.header.dynamic else images.split(1)
        outputs = [self.session(batch.contiguous().numpy()) for batch in batches]
        return self.header.unpack(*(torch.cat([*map(torch.from_numpy, parts)]) for parts in zip(*outputs, strict=True)))


def open_exported(path: Path, threads: int | None = None) -> ExportedNetwork:
    format = format_of(path) or FORMATS["onnx"]
    contents = tuple(read_bytes(file, limit=MAX_BYTES) for file in format.paths(path))
    return ExportedNetwork(format, contents, str(path), threads)


def refuse_foreign_files(format: ExportFormat, path: Path) -> None:
    """Raise an error if exporting to `path` would replace anything but an earlier export, as it was written."""
    files = format.paths(path)
    contents = tuple(read_bytes(file, limit=MAX_BYTES) if file.is_file() else b"" for file in files)
    trailer, expected = _trailers(contents)
    is_version_1 = MARK.encode() in contents[-1] and b'"trained_on"' not in contents[-1]  # which had no checksum
    for file in files:
        refuse_foreign(file, lambda _: trailer == expected or is_version_1)


def _trailers(contents: Contents) -> tuple[bytes, bytes]:
    """Return the checksum that the files end with, and the one that they should."""
    whole = b"".join(contents)
    return whole[-TRAILER_BYTES:], _checksum_trailer(whole[:-TRAILER_BYTES])


def _checksum_trailer(content: bytes) -> bytes:
    entry = b"\x0a\x0fdetlab_checksum\x12\x11%08x %08x" % (len(content), zlib.crc32(content))  # key, value
    return b"\x72%c%b" % (len(entry), entry)  # as one more of ONNX's `metadata_props`, field 14 of the protocol buffer


def _read_header(content: bytes, name: str) -> ExportHeader:
    try:
        header, _ = json.JSONDecoder().raw_decode(content[content.rindex(HEADER_START) :].decode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise DetlabError(
            f"{name} has no '{HEADER_KEY}' metadata, so it is cut short or another tool's. Make it with "
            "`detlab export`, which also takes YOLOv5 and Ultralytics .pt files."
        ) from error
    return ExportHeader.parse(header, f"{name}, metadata")
