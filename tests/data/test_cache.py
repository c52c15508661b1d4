import os
import struct
import time

import pytest

from detlab.data import cache, headers
from detlab.data.readers import formats, read_data
from detlab.data.readers.formats import coco
from tests.data.written import (
    SPLITS,
    TRAIN,
    coco_dataset,
    snapshot,
    understood,
    voc_dataset,
    write,
    write_images,
    yolo_dataset,
)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """A cache that takes even small and new datasets."""
    monkeypatch.setenv("DETLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "FEWEST_FILES", 1)
    monkeypatch.setattr(cache, "SETTLING_SECONDS", -1)
    return cache.cache_folder()


def edit_in_disguise(path, old, new):
    """Change a file but not its size or its time of writing."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file clock must tick, as SETTLING_SECONDS ensures
        path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("layout", [yolo_dataset, voc_dataset, coco_dataset])
def test_the_second_reading_opens_no_label_or_image_and_the_dataset_is_untouched(layout, tmp_path, monkeypatch):
    root = layout(tmp_path / "pets")
    before, first = snapshot(root), read_data(root)
    for module, name in (headers, "_read_one"), (formats, "read_content"), (coco, "_parse"):
        monkeypatch.delattr(module, name)
    second = read_data(root)
    assert [dataset.fingerprint() for dataset in second.splits.values()] == [
        dataset.fingerprint() for dataset in first.splits.values()
    ]
    assert (second.counts, understood(root), snapshot(root)) == (first.counts, SPLITS, before)


@pytest.mark.parametrize(
    ("layout", "file", "old", "new", "name"),
    [
        (yolo_dataset, "labels/train/b.txt", b"2 ", b"0 ", "cat"),
        (yolo_dataset, "data.yaml", b"owl", b"emu", "emu"),
        (voc_dataset, "Annotations/b.xml", b"owl", b"emu", "emu"),
        (coco_dataset, "annotations/instances_train2017.json", b"owl", b"emu", "emu"),
    ],
)
def test_an_edit_is_seen_even_with_the_same_size_and_time(tmp_path, layout, file, old, new, name):
    root = layout(tmp_path / "pets")
    assert understood(root) == SPLITS
    edit_in_disguise(root / file, old, new)
    assert understood(root)["train"][1].objects[0][0] == name


def test_replaced_and_removed_files_are_seen(tmp_path):
    root = yolo_dataset(tmp_path / "pets")
    read_data(root)
    write_images(root / "images/train", [TRAIN[1]._replace(size=(20, 40))])
    (root / "labels/train/a.txt").unlink()
    first, second, _ = understood(root)["train"]
    assert (first.objects, second.objects) == ([], [("owl", 2, 4, 18, 36)])


def test_files_that_have_just_changed_are_not_cached(tmp_path, store, monkeypatch):
    monkeypatch.setattr(cache, "SETTLING_SECONDS", 3600)
    read_data(yolo_dataset(tmp_path / "pets"))
    assert not store.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda kept: kept[:40], lambda kept: kept.replace(struct.pack("d", 0.5), struct.pack("d", 0.4)), lambda _: b""],
)
def test_a_damaged_cache_changes_nothing(tmp_path, store, damage):
    read_data(root := yolo_dataset(tmp_path / "pets"))
    entries = list(store.iterdir())
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
    assert entries and understood(root) == SPLITS


def test_a_cache_that_cannot_be_written_changes_nothing(tmp_path):
    write(tmp_path / "cache", "a file where the folder should be")
    assert understood(yolo_dataset(tmp_path / "pets")) == SPLITS


def test_entries_that_are_long_unused_are_removed(tmp_path, store):
    old = write(store / "old.npz", b"")
    os.utime(old, (0, time.time() - (cache.UNUSED_DAYS + 1) * 86400))
    read_data(yolo_dataset(tmp_path / "pets"))
    assert not old.exists() and any(store.iterdir())
