"""Images of more than 8 bits keep their contrast, whatever part of their type's range they fill."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detlab.data.images import find_range, read_image
from detlab.data.pixel_range import FULL, range_of, to_8_bits
from detlab.utils.errors import DetlabError

RAMP = np.arange(256).reshape(8, 32).repeat(4, axis=0).repeat(4, axis=1)[..., None]
COLOURS = np.dstack([RAMP, 255 - RAMP, RAMP // 2])


def scenes(hot=(slice(8, 24), slice(8, 24)), level=7520):
    images = np.random.default_rng(0).normal(7400, 4, (20, 64, 64, 1)).astype(np.float32)
    images[:, *hot] += level - 7400
    return images


@pytest.mark.parametrize(
    ("suffix", "dtype", "gain", "offset", "levels"),
    [
        *((suffix, "u2", gain, 0, RAMP) for suffix in (".png", ".tif") for gain in (4, 16, 64)),
        *((suffix, "u2", 1, 7400, levels) for suffix in (".png", ".tif") for levels in (RAMP, COLOURS)),
        (".tif", "i2", 8, -1024, RAMP),
        (".tif", "i4", 1, 2**30, RAMP),
        (".tif", "i4", 10**6, -(10**8), RAMP),
        (".tif", "u4", 10**7, 5, RAMP),
        (".tif", "f4", 0.1, -12.5, RAMP),
        (".tif", "f4", 1e-9, 0, RAMP),
    ],
)
def test_every_depth_gives_the_8_bit_scene(tmp_path, suffix, dtype, gain, offset, levels):
    path = tmp_path / f"deep{suffix}"
    assert cv2.imwrite(path, (levels[..., ::-1] * gain + offset).astype(dtype))
    for pixel_range in find_range([path]), None:
        assert abs(read_image(path, None, pixel_range) - levels).max() == 0


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_deep_grey_is_turned_upright(tmp_path, kind, turn):
    exif = Image.Exif()
    exif[274] = turn
    Image.fromarray(RAMP[..., 0].astype("u1")).save(tmp_path / "plain", kind, exif=exif)
    Image.fromarray(RAMP[..., 0].astype("u2") + 7400).save(tmp_path / "deep", kind, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "deep", None, (7400, 7655)), read_image(tmp_path / "plain"))


def test_8_bits_have_no_range_and_ignore_one(tmp_path):
    cv2.imwrite(path := tmp_path / "dim.png", (RAMP // 64).astype("u1"))
    assert find_range([path]) is None
    assert (read_image(path, None, (1, 2)) == RAMP // 64).all()


@pytest.mark.parametrize("value", [0, -9999, -3.4e38, 65535, np.nan, np.inf])
@pytest.mark.parametrize("place", [np.s_[:, 40::9, 40::9], np.s_[:, :, 50], np.s_[:, 50:], np.s_[3, 30:, 30:]])
def test_hot_pixels_dead_columns_and_fill_leave_the_contrast(value, place):
    images = scenes()
    images[place] = value
    pixels = to_8_bits(images[0], range_of(images)).astype(int)
    assert pixels[12, 12, 0] - pixels[2, 2, 0] > 140


def test_a_small_hot_object_is_not_clipped():
    images = scenes((slice(8, 10), slice(8, 11)), level=9000)
    assert range_of(images) == (images.min(), images.max())


def test_an_object_in_few_images_stays_brighter_than_the_rest():
    images = scenes()
    images[0, 40:50, 40:50] = 30000
    pixels = to_8_bits(images[0], range_of(images))
    assert pixels[45, 45, 0] == 255 and 140 < pixels[:30].max() < 200


def test_nan_is_black_and_a_blank_image_is_no_error():
    assert to_8_bits(np.array([[[np.nan], [2.0]]]), (1, 2)).tolist() == [[[0] * 3, [255] * 3]]
    for value, level in (np.nan, 0), (0.2, 51):
        assert (to_8_bits(np.full((4, 4, 1), value), None) == level).all()


def test_an_image_outside_the_range_gives_its_own():
    assert (to_8_bits(RAMP + 30000, (7400, 7520)) == RAMP).all()


def test_the_full_range_is_as_version_1_read_it(tmp_path):
    values = np.random.default_rng(0).integers(9000, 50000, (16, 16, 3)).astype("u2")
    cv2.imwrite(grey := tmp_path / "grey.png", values[..., 0])
    cv2.imwrite(colour := tmp_path / "colour.png", values[..., ::-1])
    assert find_range([grey, colour], prefer_full=True) == FULL
    assert (read_image(grey, None, FULL) == (values[..., :1] / 257).round()).all()
    assert (read_image(colour, None, FULL) == values >> 8).all()


def test_a_kind_of_tiff_that_is_not_read_is_named(tmp_path):
    cv2.imwrite(path := tmp_path / "colour.tif", COLOURS.astype("f4"), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    with pytest.raises(DetlabError, match="RGB of up to 16"):
        read_image(path)


def test_deep_colour_in_separate_planes_is_refused(tmp_path):
    cv2.imwrite(path := tmp_path / "planes.tif", COLOURS.astype("u2"))
    planar_configuration = b"\x1c\x01\x03\x00\x01\x00\x00\x00"
    path.write_bytes(path.read_bytes().replace(planar_configuration + b"\x01", planar_configuration + b"\x02"))
    with pytest.raises(DetlabError, match="Save it interleaved"):
        read_image(path)


@given(st.integers(1, 200), st.integers(-(10**6), 10**6))
def test_gain_and_offset_change_nothing(gain, offset):
    values = RAMP * gain + offset
    assert (to_8_bits(values, range_of([values])) == RAMP).all()
