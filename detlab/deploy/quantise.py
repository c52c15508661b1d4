"""The images that INT8 is calibrated on."""

from collections.abc import Iterator

from detlab.data.dataset import Dataset
from detlab.data.tiles import Pyramid, cut
from detlab.deploy.formats import Array
from detlab.deploy.runtime import ExportedNetwork
from detlab.deploy.sources import read_picture, some_files
from detlab.evaluation.inference import letterbox, reading_size
from detlab.utils.console import progress_bar
from detlab.utils.seeding import generator

CALIBRATION_IMAGES = 128


def calibration_inputs(network: ExportedNetwork, train: Dataset, count: int) -> Iterator[Array]:
    """Yield each image as `val` and `predict` would give it to the network, or one of its tiles if that takes tiles."""
    files, imgsz, random = some_files(train, count), network.header.imgsz, generator("calibration tiles")
    with progress_bar("Calibrating") as show:
        for done, file in enumerate(files):
            picture = read_picture(file, reading_size(network, imgsz), network.pixel_range or train.pixel_range)
            if network.tile:
                window = random.choice(Pyramid(*picture.original_size, network.tile).windows)
                picture = picture._replace(pixels=cut(picture.pixels, window, imgsz))
            images, _ = letterbox([picture], network.padded_size(*picture.pixels.shape[1::-1]), network.device)
            yield network.fitted(images).contiguous().numpy()
            show(done / len(files))
