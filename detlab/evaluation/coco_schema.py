"""The fields of COCO's JSON files that box evaluation needs, and their decoding. Other fields are skipped."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes

SIZE_LIMIT = 2**30

Content = TypeVar("Content")
WrittenId = int | float | str  # an id that passed through a tensor is often written 17.0
Side = Annotated[float, msgspec.Meta(ge=0, le=2**31)]


class Located(msgspec.Struct, gc=False):
    image_id: WrittenId
    category_id: WrittenId
    bbox: tuple[float, float, float, float]  # left, top, width, height


class Result(Located):
    score: float


class Annotation(Located):
    area: float | None = None
    iscrowd: bool | float | None = None


class Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None
    width: Side | None = None
    height: Side | None = None


class Category(msgspec.Struct, gc=False):
    id: int | str
    name: str | int | None = None


class Instances(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation]


def decode(path: Path, schema: type[Content], *, expected: str) -> Content:
    """The file's content. `expected` is the sentence that tells the user what it should hold."""
    content = read_bytes(path, limit=SIZE_LIMIT).removeprefix(BOM_UTF8)
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise DetlabError(f"{path}: {error}. {expected}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DetlabError(f"{path}: {error}. Save it whole, as UTF-8 JSON with no NaN or comments.") from error
