import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from detlab.data.headers import read_headers
from detlab.data.images import fit_image, fitted_size, read_image
from detlab.data.readers import read_data
from detlab.utils.errors import DetlabError
from tests.data.written import Picture, refused, voc_text, write, yolo_dataset

BOX = 8, 16, 32, 40


def marked(size=(96, 64)):
    """A dark image with a bright box."""
    image = Image.new("RGB", size, (20, 20, 20))
    image.paste((240, 240, 240), BOX)
    return image


def bright_box(pixels):
    rows, columns = np.nonzero(pixels[..., 1] > 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def encoded(image, kind, turn=None, **options):
    if turn:
        options["exif"] = Image.Exif()
        options["exif"][274] = turn
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_a_rotated_photo_is_upright_and_its_header_says_the_same_size(tmp_path, kind, turn):
    path = write(tmp_path / "photo.jpg", encoded(marked(), kind, turn))
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(marked(), "PNG", turn)))))
    assert bright_box(read_image(path)) == bright_box(upright)
    assert bright_box(read_image(path, 48)) == [value // 2 for value in bright_box(upright)]
    assert tuple(read_headers([str(path)]).sizes[0]) == upright.shape[1::-1]


@pytest.mark.parametrize("turn", range(5, 9))
@pytest.mark.parametrize("labelled", ["upright", "as stored"])
def test_boxes_land_on_their_objects_in_a_rotated_photo(tmp_path, turn, labelled):
    upright = read_image(write(tmp_path / "val/photo.jpg", encoded(marked(), "JPEG", turn)))
    size, box = ((64, 96), bright_box(upright)) if labelled == "upright" else ((96, 64), BOX)
    write(tmp_path / "val/photo.xml", voc_text(Picture("photo", size, [("lamp", *box)])))
    assert read_data(tmp_path, ["val"]).splits["val"].boxes.tolist() == [bright_box(upright)]


@pytest.mark.parametrize(
    "content",
    [
        encoded(marked().convert("L"), "JPEG"),
        encoded(marked().convert("CMYK"), "JPEG"),
        encoded(marked(), "JPEG", progressive=True),
        encoded(marked(), "JPEG") + b"a phone's video\0" * 200,
        encoded(marked(), "JPEG", exif=b"Exif\0\0not TIFF data"),
        encoded(marked().quantize(4), "PNG", transparency=b"\x80\xff"),
        encoded(marked().convert("RGBA"), "PNG"),
        encoded(marked().convert("LA"), "PNG"),
        encoded(Image.fromarray(np.array(marked())[..., 0].astype(np.uint16) * 257), "PNG"),
        cv2.imencode(".png", np.array(marked()).astype(np.uint16) * 257)[1].tobytes(),
        encoded(marked(), "BMP"),
    ],
    ids=["grey", "CMYK", "progressive", "trailer", "bad EXIF", "palette", "RGBA", "LA", "grey 16", "RGB 16", "BMP"],
)
def test_every_kind_of_image_gives_the_same_rgb_whatever_its_name(tmp_path, content):
    path = write(tmp_path / "été 猫.jpg", content)
    pixels, headers = read_image(path), read_headers([str(path)])
    assert (pixels.dtype, pixels.shape, pixels.flags.writeable) == (np.uint8, (64, 96, 3), True)
    assert abs(pixels.astype(int) - np.array(marked())).mean() < 2
    assert (headers.sizes.tolist(), headers.faults, path.read_bytes()) == ([[96, 64]], [], content)


def test_channels_are_red_green_blue(tmp_path):
    for kind in "JPEG", "PNG":
        path = write(tmp_path / kind, encoded(Image.new("RGB", (8, 8), (200, 100, 0)), kind))
        assert np.allclose(read_image(path)[0, 0], (200, 100, 0), atol=3)


@given(st.integers(1, 700), st.integers(1, 700), st.integers(1, 200))
def test_the_size_is_exactly_the_fitted_one(tmp_path_factory, width, height, size):
    path = write(tmp_path_factory.getbasetemp() / "sized.jpg", encoded(Image.new("L", (width, height)), "JPEG"))
    expected = fitted_size(width, height, size)
    assert max(expected) == size
    assert read_image(path, size).shape[1::-1] == fit_image(read_image(path), size).shape[1::-1] == expected


def test_a_photo_of_fifty_megapixels_is_read_with_its_object_in_place(tmp_path):
    photo = Image.new("L", (8165, 6125))
    photo.paste(255, (6000, 4000, 8000, 6000))
    path = write(tmp_path / "photo.jpg", encoded(photo, "JPEG"))
    assert read_headers([str(path)]).sizes.tolist() == [[8165, 6125]]
    assert np.allclose(bright_box(read_image(path, 640)), np.array([6000, 4000, 8000, 6000]) * 640 / 8165, atol=1)


def png_claiming(side):
    png, header = encoded(marked(), "PNG"), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        *((encoded(NOISE, kind)[:1500], "truncated") for kind in ("JPEG", "PNG", "BMP", "WEBP")),
        (png_claiming(13_000), "limit of 160 megapixels"),
        (png_claiming(60_000), "limit of 160 megapixels"),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_named_before_training_and_when_decoded(tmp_path, content, cause):
    path = write(yolo_dataset(tmp_path) / "images/train/b.jpg", content)
    assert f"{path}: " in refused(tmp_path) and cause in refused(tmp_path)
    assert read_data(tmp_path, skip_bad=True).counts["skipped_images"] == 1
    with pytest.raises(DetlabError, match=r"b\.jpg: "):
        read_image(path)


def test_a_jpeg_whose_end_is_zeros_is_truncated(tmp_path):
    write(yolo_dataset(tmp_path) / "images/train/b.jpg", encoded(NOISE, "JPEG")[:1500] + bytes(5000))
    assert "truncated" in refused(tmp_path)


def test_a_deleted_image_is_named(tmp_path):
    with pytest.raises(DetlabError, match=r"gone\.jpg: cannot be read"):
        read_image(tmp_path / "gone.jpg")
