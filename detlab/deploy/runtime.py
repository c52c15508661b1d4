"""An exported file as a network, run by ONNX Runtime on the CPU."""

import zlib
from pathlib import Path

import msgspec
import onnxruntime
import torch
from torch import Tensor

from detlab.deploy.layouts import BEST_ROWS, HEADER_KEY, INPUT, OnnxHeader
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes

MAX_BYTES = 2**31  # of a protocol buffer
TRAILER_BYTES = 38


class OnnxNetwork:
    """An exported file, run on `threads` threads or on as many as PyTorch uses."""

    device = torch.device("cpu")

    def __init__(self, path: Path, threads: int | None = None) -> None:
        self.path = path
        self.session = _open_session(path, threads or torch.get_num_threads())
        self.header = header = _read_header(path, self.session.get_modelmeta().custom_metadata_map)
        self.classes, self.class_names, self.nms_free = header.classes, header.class_names, header.nms_free
        self.imgsz: int | None = header.imgsz
        self.pixel_range = header.pixel_range
        self.most_objects = BEST_ROWS if header.best_only else None

    def padded_size(self, width: int, height: int) -> tuple[int, int]:
        side, stride = self.header.imgsz, self.header.stride
        if self.header.dynamic:
            return width + -width % stride, height + -height % stride
        if max(width, height) > side:
            raise DetlabError(
                f"{self.path} takes {side} × {side} pixels only. Leave --imgsz out, or export again with --dynamic."
            )
        return side, side

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        batches = [images] if self.header.dynamic else images.split(1)
        outputs = [self.session.run(None, {INPUT: batch.contiguous().numpy()}) for batch in batches]
        return self.header.unpack(*(torch.cat([*map(torch.from_numpy, parts)]) for parts in zip(*outputs, strict=True)))


def checksum_trailer(content: bytes) -> bytes:
    """The bytes that append a file's length and CRC to its metadata. ONNX has no checksum of its own."""
    entry = b"\x0a\x0fdetlab_checksum\x12\x11%08x %08x" % (len(content), zlib.crc32(content))  # key, value
    return b"\x72%c%b" % (len(entry), entry)  # as one more `metadata_props`, field 14 of the protocol buffer


def _open_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the cores decode images
    content = read_bytes(path, limit=MAX_BYTES)
    body, trailer = content[:-TRAILER_BYTES], content[-TRAILER_BYTES:]
    expected = checksum_trailer(body)
    if trailer != expected and trailer[:-8] == expected[:-8]:  # a tool that rewrites the file changes its length too
        raise DetlabError(f"{path}: damaged: its content is not what was exported. Copy or export it again.")
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base class
        raise DetlabError(f"{path}: ONNX Runtime cannot load it ({str(error).strip()}). Export it again.") from error


def _read_header(path: Path, metadata: dict[str, str]) -> OnnxHeader:
    try:
        return OnnxHeader.parse(msgspec.json.decode(metadata[HEADER_KEY]), f"{path}, metadata")
    except (KeyError, msgspec.DecodeError) as error:
        raise DetlabError(
            f"{path} has no '{HEADER_KEY}' metadata, so its outputs are unknown. Make it with `detlab export`, "
            "which also takes YOLOv5 and Ultralytics .pt files."
        ) from error
