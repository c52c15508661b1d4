import colorsys
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFilter

from detlab.cfg.settings import Augment
from detlab.data import loader as loader_module
from detlab.data.dataset import Dataset
from detlab.data.loader import Loader
from detlab.data.pool import Pool, Sample
from detlab.data.render import colour_table, recolour
from detlab.data.scenes import Scenes, scene_targets
from detlab.utils.devices import working_on
from detlab.utils.errors import DetlabError

CPU = torch.device("cpu")
PLAIN = {"hue": 0, "saturation": 0, "value": 0}
STILL = {"mosaic": 0, "scale": 0, "translate": 0, "flip_horizontal": 0, **PLAIN}


@pytest.fixture(scope="module")
def rectangles(tmp_path_factory):
    """Black images of many shapes, each with a rectangle that is red, green or blue by its class."""
    folder, random = tmp_path_factory.mktemp("rectangles"), np.random.default_rng(0)
    count = 22
    sizes, labels = random.integers(60, 140, (count, 2)), np.arange(count) % 3
    corners = (sizes * random.uniform(0.1, 0.4, (count, 2))).astype(int)
    boxes = np.hstack([corners, corners + (sizes * random.uniform(0.25, 0.5, (count, 2))).astype(int)])
    for index, ((width, height), (left, top, right, bottom)) in enumerate(zip(sizes, boxes, strict=True)):
        image = np.zeros((height, width, 3), np.uint8)
        image[top:bottom, left:right, 2 - labels[index]] = 255
        cv2.imwrite(str(folder / f"{index}.png"), image)
    files, ids = tuple(f"{index}.png" for index in range(count)), tuple(range(count))
    columns = boxes.astype(float), labels, np.ones(count), np.zeros(count, bool)
    return Dataset(("r", "g", "b"), (0, 1, 2), True, folder, files, ids, sizes, np.arange(count + 1), *columns)


def make(dataset, seed=0, workers=1, options=None, **augment):
    return Loader(
        dataset, Augment(**augment), batch=4, imgsz=96, seed=seed, device=CPU, workers=workers, **options or {}
    )


def same(first, second):
    return torch.equal(first.images, second.images) and torch.equal(first.targets, second.targets)


def decoded(loader):
    return [len(pool.result().images) for pool in loader._pools.values()]


def painted(image, label):
    return image[label] - image[(label + 1) % 3] > 0.5


@given(
    seed=st.integers(0, 10**6),
    mosaic=st.sampled_from([0, 0.5, 1]),
    size=st.sampled_from([64, 96]),
    extra=st.sampled_from([(), ({"HorizontalFlip": {"p": 0.5}}, {"RandomRotate90": {"p": 1}})]),
)
def test_boxes_follow_their_pixels(rectangles, seed, mosaic, size, extra):
    loader = make(rectangles, seed, mosaic=mosaic, flip_vertical=0.5, albumentations=extra, **PLAIN)
    images, targets = loader.batch(seed % 50, size)
    covered = torch.zeros(images.shape, dtype=torch.bool)
    for image, label, left, top, right, bottom in targets[targets[:, 4] > 0].round().long().tolist():
        assert painted(images[image], label)[top + 1 : bottom - 1, left + 1 : right - 1].all()
        covered[image, label, max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
    for image, boxed in zip(images, covered, strict=True):  # only slivers at the border may go without a box
        for label in range(3):
            assert not (painted(image, label) & ~boxed[label])[size // 4 : -size // 4, size // 4 : -size // 4].any()


@given(seed=st.integers(0, 10**6))
def test_a_turned_box_is_tight(rectangles, seed):
    images, targets = make(rectangles, seed, **STILL | {"degrees": 40, "shear": 10}).batch(0, 96)
    for image, label, *box in targets.tolist():
        y, x = painted(images[int(image)], int(label)).numpy().nonzero()
        if min(box) > 0 and max(box) < 96:
            assert box == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=2)


def test_an_epoch_without_augmentation_shows_every_image_centred(rectangles):
    loader = make(rectangles, **STILL)
    boxes = torch.cat([loader.batch(step, 96).targets[:, 2:] for step in range(loader.batches)]).numpy()
    scales = 96 / rectangles.sizes.max(axis=1, keepdims=True)
    expected = rectangles.boxes * scales + np.tile(96 - rectangles.sizes * scales, 2) / 2
    assert (np.abs(expected[:, None] - boxes).max(axis=2).min(axis=1) < 0.6).all()


def test_mixup_keeps_the_boxes_of_both_images(rectangles):
    images, targets = make(rectangles, **STILL | {"mixup": 1}).batch(0, 96)
    assert targets[:, 0].tolist() == [0, 1, 2, 3] * 2
    for image, label, left, top, right, bottom in targets.round().long().tolist():
        assert images[image, label, top + 1 : bottom - 1, left + 1 : right - 1].min() > 0.3


@pytest.mark.parametrize("threads", [2, 3])
def test_a_batch_is_the_same_with_any_number_of_threads(rectangles, threads):
    with working_on(CPU, 1):
        alone = make(rectangles, mixup=0.5).batch(0, 96)
    with working_on(CPU, threads):
        assert same(make(rectangles, mixup=0.5).batch(0, 96), alone)


def test_mosaic_and_mixup_stop_when_told(rectangles):
    loader = make(rectangles, mixup=1, scale=0, translate=0)
    assert len(loader.batch(7, 96).targets) > 4
    assert loader.batch(7, 96, mosaic=False).targets[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("extra", [(), ({"GaussNoise": {"p": 1}}, {"HorizontalFlip": {}})])
def test_a_batch_depends_on_the_seed_and_the_step_alone(rectangles, monkeypatch, extra):
    monkeypatch.setattr(loader_module, "BLOCK_IMAGES", 8)
    options = {"mixup": 0.5, "albumentations": extra}
    loader = make(rectangles, **options)
    batches = [loader.batch(step, 64) for step in range(13)]
    assert not same(batches[0], batches[loader.batches])
    assert not same(batches[0], make(rectangles, seed=1, **options).batch(0, 64))

    monkeypatch.setattr(loader_module, "cache_budget", lambda device: 0)
    streaming = make(rectangles, workers=3, **options)
    assert all(same(batches[step], streaming.batch(step, 64)) for step in (12, 3, 4, 5, 6, 0))
    assert len(streaming._pools) == 2


def test_ranks_share_out_one_global_batch(rectangles):
    whole, part = (
        make(rectangles, options={"rows": rows}, mixup=0.5).batch(2, 64) for rows in (slice(None), slice(1, None, 2))
    )
    expected = whole.targets[whole.targets[:, 0] % 2 == 1]
    expected[:, 0] //= 2
    torch.testing.assert_close(part.images, whole.images[1::2])
    assert torch.equal(part.targets, expected)


def test_a_rank_decodes_only_the_images_that_its_rows_show(rectangles, monkeypatch):
    expected = make(rectangles, options={"rows": slice(1, None, 4)}, mixup=0.5).batch(2, 64)
    monkeypatch.setattr(loader_module, "cache_budget", lambda device: 0)
    loader = make(rectangles, options={"rows": slice(1, None, 4)}, mixup=0.5)
    assert same(loader.batch(2, 64), expected)
    loader.batch(2, 64, mosaic=False)
    assert decoded(loader) == [6, 6]  # one image for each batch of a block


@pytest.mark.parametrize("size", [32, 96, 160])
def test_the_devices_decoder_gives_nearly_the_hosts_batch(rectangles, tmp_path, size):
    """Of a mix of plain, grey, rotated and CMYK JPEG files and PNG files."""
    for index, name in enumerate(rectangles.files):
        image, exif = Image.open(rectangles.path(index)).filter(ImageFilter.GaussianBlur(3)), Image.Exif()
        exif[ExifTags.Base.Orientation] = 3 if index == 1 else 1
        image.convert({2: "L", 3: "CMYK"}.get(index, "RGB")).save(
            tmp_path / name, "JPEG" if index else "PNG", exif=exif
        )
    photos = Dataset(**vars(rectangles) | {"root": tmp_path})
    host, device = (make(photos, options={"decode_on_device": wanted}) for wanted in (False, True))
    for step in range(host.batches):
        expected, found = host.batch(step, size), device.batch(step, size)
        assert torch.equal(found.targets, expected.targets)
        assert (found.images - expected.images).abs().mean(dim=(1, 2, 3)).max() < 0.01
    (tmp_path / "5.png").write_bytes((tmp_path / "5.png").read_bytes()[:300])
    with pytest.raises(DetlabError, match=r"5\.png"):
        make(photos, options={"decode_on_device": True}).batch(0, size)


@pytest.mark.slow
def test_compiled_augmentation_is_one_graph_for_all_blocks(rectangles, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, *_, **__: graphs.append(graph) or graph)
    )
    monkeypatch.setattr(loader_module, "BLOCK_IMAGES", 8)
    eager, compiled = (
        make(rectangles, options={"compiled": on, "stream_blocks": True}, mixup=0.5) for on in (False, True)
    )
    assert all(same(eager.batch(step, 64), compiled.batch(step, 64)) for step in range(7))
    assert len(graphs) == 1


def test_crowds_are_not_trained_on(rectangles):
    crowded = Dataset(**vars(rectangles) | {"crowd": np.ones(len(rectangles), bool)})
    assert make(crowded).batch(0, 64).targets.tolist() == [[0] * 6]


@given(st.tuples(*[st.integers(0, 255)] * 3), st.floats(0.3, 1.7), st.floats(0.6, 1.4))
def test_saturation_and_value_are_those_of_hsv(pixel, saturation_gain, value_gain):
    hue, saturation, value = colorsys.rgb_to_hsv(*(np.array(pixel) / 255))
    expected = colorsys.hsv_to_rgb(hue, min(saturation * saturation_gain, 1), min(value * value_gain, 1))
    image = torch.tensor(pixel).float().view(1, 3, 1, 1)
    result = torch.cat(
        recolour(image.unbind(1), colour_table(np.array([[0, saturation_gain, value_gain]], np.float32), CPU))
    )
    assert result.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_a_third_of_a_turn_takes_red_to_green():
    result = torch.cat(
        recolour(
            torch.tensor([255.0, 0, 0]).view(1, 3, 1, 1).unbind(1),
            colour_table(np.array([[2 * np.pi / 3, 1, 1]], np.float32), CPU),
        )
    )
    assert result.flatten().tolist() == pytest.approx([0, 1, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"Blurr": {}}, "Did you mean 'Blur'"),
        ({"Blur": {"limit": 3}}, "limit"),
        ({"Blur": 3}, "write each transform"),
        ({"Normalize": {}}, "8-bit RGB"),
        ({"RandomCrop": {"width": 500, "height": 500}}, "fails on an image"),
    ],
)
def test_a_bad_transform_is_named(rectangles, item, message):
    with pytest.raises(DetlabError, match=message):
        make(rectangles, albumentations=[item]).batch(0, 64)


@pytest.mark.parametrize(("left", "kept"), [(0, [[40, 10, 60, 30]]), (50, [[0, 10, 10, 30]]), (59, [])])
def test_albumentations_gets_the_source_image_and_drops_slivers(tmp_path, left, kept):
    cv2.imwrite(str(tmp_path / "0.png"), np.zeros((600, 800, 3), np.uint8))
    columns = np.array([[40.0, 10, 60, 30]]), np.array([0]), np.ones(1), np.zeros(1, bool)
    large = Dataset(("a",), (0,), True, tmp_path, ("0.png",), (1,), np.array([[800, 600]]), np.arange(2), *columns)
    crop = {"Crop": {"x_min": left, "y_min": 0, "x_max": left + 96, "y_max": 96}}
    targets = make(large, albumentations=[crop], **STILL).batch(0, 96).targets
    assert targets[(targets[:, 0] == 0) & (targets[:, 4] > 0), 2:].round().tolist() == kept


def test_stream_blocks_decode_a_block_at_a_time_and_change_no_batch(rectangles, monkeypatch):
    monkeypatch.setattr(loader_module, "BLOCK_IMAGES", 8)
    options = {"batch": 4, "imgsz": 64, "seed": 0, "device": torch.device("cpu"), "workers": 1}
    whole, blocks = (Loader(rectangles, Augment(), stream_blocks=short, **options) for short in (False, True))
    assert same(whole.batch(0, 64), blocks.batch(0, 64))
    assert max(decoded(blocks)) < decoded(whole)[0] == len(rectangles)


@pytest.mark.parametrize(
    ("box", "kept"),
    [
        ([-80, 0, 10, 20], [[0, 0, 10, 20]]),  # a ninth shows
        ([-100, 0, 10, 20], []),  # an eleventh shows
        ([5, 5, 6, 310], [[5, 5, 6, 310]]),  # thin, but whole
        ([-200, 5, 100, 6], [[0, 5, 100, 6]]),  # thin, and cut along its length
        ([-3, 5, 2, 20], []),  # cut to a sliver
        ([5, 5, 7.1, 7], [[5, 5, 7.1, 7]]),
        ([5, 5, 7, 7], []),
    ],
)
def test_a_box_stays_unless_it_is_cut_to_a_remnant_or_too_small_to_see(box, kept):
    sample = Sample(np.zeros((320, 320, 3), np.uint8), np.array([box], float), np.array([0]))
    pool = Pool.from_host(np.array([0]), lambda _: sample, 320, torch.device("cpu"), 1)
    scenes = Scenes(np.array([[[1]]]), np.zeros((1, 1, 1, 2), int), np.eye(3)[None])
    assert scene_targets(scenes, pool, 320)[:, 2:].tolist() == kept
