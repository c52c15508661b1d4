"""Tiles and class balance, from the windows to the batches."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detlab.cfg.settings import Augment
from detlab.data import loader as loader_module
from detlab.data import sampler as sampler_module
from detlab.data.balance import rare_classes
from detlab.data.dataset import Dataset
from detlab.data.loader import Loader
from detlab.data.readers import read_data
from detlab.data.sampler import Sampler
from detlab.data.tiles import Pyramid
from detlab.data.visibility import LostBoxes, fitting_imgsz, fitting_tile
from detlab.deploy.sources import some_pictures

NO_BLOCKS = np.zeros(0, int)
STILL = Augment(mosaic=0, scale=0, translate=0, flip_horizontal=0, hue=0, saturation=0, value=0)


def dataset_of(images, root=Path(), classes=2):
    """Each image is its width and height, and a list of (label, left, top, right, bottom)."""
    rows = np.array([box for _, boxes in images for box in boxes], float)
    numbers, sizes = tuple(range(len(images))), np.array([size for size, _ in images])
    offsets = np.cumsum([0, *(len(boxes) for _, boxes in images)])
    names = tuple(map(str, range(classes))), tuple(range(classes)), True
    columns = rows[:, 1:], rows[:, 0].astype(int), np.ones(len(rows)), np.zeros(len(rows), bool)
    return Dataset(*names, root, tuple(f"{n}.png" for n in numbers), numbers, sizes, offsets, *columns)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Black images of mixed sizes with white boxes: small ones, one across many tiles, and none."""
    images = [((500, 300), [(0, 60 + 9 * n, 50, 68 + 9 * n, 58), (1, 200, 100, 420, 280)]) for n in range(4)]
    images += [((50, 40), [(0, 10, 10, 20, 20)]), ((300, 500), [])]
    folder = tmp_path_factory.mktemp("large")
    for index, ((width, height), boxes) in enumerate(images):
        pixels = np.zeros((height, width), np.uint8)
        for _, left, top, right, bottom in boxes:
            pixels[top:bottom, left:right] = 255
        cv2.imwrite(str(folder / f"{index}.png"), pixels)
    return dataset_of(images, folder)


def load(dataset, augment=STILL, **options):
    options = {"workers": 1, "tile": 64} | options
    return Loader(dataset, augment, batch=4, imgsz=64, seed=0, device=torch.device("cpu"), **options)


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(32, 700), st.integers(0, 99))
def test_some_window_answers_for_every_box(width, height, tile, seed):
    random, pyramid = np.random.default_rng(seed), Pyramid(width, height, tile)
    sides = np.minimum(np.exp(random.uniform(0, 8, (30, 2))), (width, height))
    starts = random.random((30, 2)) * ((width, height) - sides)
    answers = pyramid.answers_for(np.arange(len(pyramid.windows))[:, None], np.hstack([starts, starts + sides]))
    assert answers.any(axis=0).all()
    assert pyramid.windows.min() == 0 and pyramid.windows[-1].tolist() == [0, 0, width, height]


def test_an_epoch_of_tiles_shows_every_object_with_its_box_on_its_pixels(large):
    loader, lengths = load(large), {0: set(), 1: set()}
    for step in range(loader.batches):
        images, targets = loader.batch(step, 64)
        for image, label, left, top, right, bottom in targets[targets.any(dim=1)].round().int().tolist():
            lengths[label].add(right - left)
            if min(right - left, bottom - top) > 3:
                assert images[image, 0, top + 1 : bottom - 1, left + 1 : right - 1].min() > 0.9
    assert {8, 13} <= lengths[0] and 28 in lengths[1]  # in a tile, in the small image, and in the whole large one


def test_an_epoch_has_each_tile_with_an_object_once_and_other_backgrounds_each_time(large):
    sampler = Sampler(large, 64)
    epochs = [sampler.order(np.random.default_rng(seed), NO_BLOCKS).tolist() for seed in range(8)]
    always = set.intersection(*map(set, epochs))
    assert all(len(set(epoch)) == len(epoch) == len(always) + round(len(always) / 2) for epoch in epochs)
    assert all(len(sampler.read(tile, 64).labels) for tile in always)
    assert 5 in sampler.images[np.concatenate(epochs)]


@pytest.mark.parametrize("options", [{}, {"tile": 0, "balance": 1}])
def test_batches_depend_on_the_step_alone(large, monkeypatch, options):
    monkeypatch.setattr(loader_module, "BLOCK_IMAGES", 8)
    resident = load(large, Augment(), **options)
    expected = [resident.batch(step, 64) for step in range(9)]
    monkeypatch.setattr(loader_module, "cache_budget", lambda _: 0)
    streamed = load(large, Augment(), workers=3, **options)
    for step in 8, 2, 3:
        assert all(map(torch.equal, streamed.batch(step, 64), expected[step]))


def test_an_image_is_decoded_once_for_all_its_tiles(large, monkeypatch):
    decoded, read_image = [], sampler_module.read_image
    monkeypatch.setattr(sampler_module, "read_image", lambda path, *rest: decoded.append(path) or read_image(path))
    load(large).batch(0, 64)
    assert len(decoded) == len(set(decoded)) == len(large)


@pytest.mark.parametrize(
    ("size", "lengths", "imgsz", "tile"),
    [
        ((4000, 3000), [10], 320, 192),
        ((4000, 3000), [32, 2000], 640, 1280),
        ((4000, 3000), [100], 640, 0),
        ((640, 480), [12], 640, 0),
    ],
)
def test_tiles_follow_the_small_objects(size, lengths, imgsz, tile):
    dataset = dataset_of([(size, [(label, 0, 0, length, length) for label, length in enumerate(lengths)])])
    assert (fitting_imgsz(dataset), fitting_tile(dataset, imgsz)) == (imgsz, tile)
    assert not LostBoxes(dataset, imgsz, tile).count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bccd", "aquarium", "raccoon", "coco"])
def test_ordinary_data_is_neither_tiled_nor_balanced(real_data, name):
    train = read_data(real_data / name).splits["train"]
    assert not any(fitting_tile(train, imgsz) for imgsz in (32, 64, 128, 320, 640, 1280))
    assert fitting_imgsz(train) == 640 and not rare_classes(train)


@pytest.mark.parametrize(("balance", "draws"), [(0, 1), (0.5, 65 * 8 / 72), (1, 65 / 2)])
def test_balance_draws_a_rare_class_more_often_in_an_epoch_of_the_same_length(balance, draws):
    dataset = dataset_of([((64, 64), [(int(index == 0), 0, 0, 9, 9)]) for index in range(65)], classes=3)
    order = Sampler(dataset, balance=balance).order(np.random.default_rng(0), NO_BLOCKS)
    assert len(order) == 65 and abs((order == 0).sum() - draws) < 1
    assert rare_classes(dataset) == ["1"] and not rare_classes(dataset.select(np.arange(20)))
    assert not rare_classes(replace(dataset, crowd=dataset.labels == 1))


def test_pictures_for_calibration_are_tiles_if_the_network_takes_tiles(large):
    assert {picture.original_size for picture in some_pictures(large, 9, 32, None)} == set(map(tuple, large.sizes))
    tiles = list(some_pictures(large, 9, 32, 64))
    assert len(tiles) == 9 and (64, 64) in {picture.original_size for picture in tiles}
    assert {max(picture.pixels.shape) for picture in tiles} == {32}


def test_a_plain_epoch_is_a_permutation(large):
    assert (Sampler(large).order(np.random.default_rng(3), NO_BLOCKS) == np.random.default_rng(3).permutation(6)).all()
