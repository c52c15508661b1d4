"""Image files as the pictures that a network takes."""

from pathlib import Path

from detlab.data.dataset import Dataset
from detlab.data.images import TURNS, BadImageError, open_image, orientation, read_image
from detlab.evaluation.inference import Picture
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import generator


def read_picture(path: Path, imgsz: int) -> Picture:
    """The same pixels as `val` gives the network."""
    pixels = read_image(path, imgsz)
    try:
        with path.open("rb") as file, open_image(file) as image:
            turned = TURNS[orientation(image)][0]
            return Picture(pixels, image.size[::-1] if turned else image.size)
    except (BadImageError, OSError) as error:
        raise DetlabError(f"{path}: changed while it was read ({error}). Try again.") from error


def some_files(dataset: Dataset, count: int) -> list[Path]:
    """Images from all over a dataset: the same ones every time."""
    return [dataset.path(image) for image in generator("some files").permutation(len(dataset))[:count]]
