import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detlab.data.inspection import inspect_data
from detlab.data.readers import read_data
from detlab.utils.errors import DetlabError
from detlab.utils.files import to_json
from tests.data.readers.test_tools import cvat_dataset, labelme_dataset
from tests.data.written import (
    SPLITS,
    TRAIN,
    Picture,
    coco_content,
    coco_dataset,
    understood,
    voc_dataset,
    write,
    yolo_dataset,
)

WORDS = st.text("abzAZ019 é猫-_.&<'", min_size=1, max_size=6).filter(lambda word: word == word.strip())
SCRAPS = [
    *b"0 1 -1 0.5 1e999 1e308 nan , ; . # \" ' [ ] { } : - < > & / \\ .. ~ * null true 99999999999999999999".split(),
    *(b" ", b"\n", b"\r", b"\t", b"\0", b"\xff", b"\xef\xbb\xbf", b"<object>", b"</bndbox>", "²".encode()),
]
EDITS = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 6), st.sampled_from(SCRAPS)), min_size=1, max_size=3)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from(["nan", "inf"]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=4,
)


@st.composite
def datasets(draw):
    classes = tuple(draw(st.lists(WORDS, min_size=1, max_size=4, unique=True)))

    def picture(name):
        size = draw(st.tuples(st.integers(8, 70), st.integers(8, 70)))
        spans = [st.lists(st.integers(0, side * 4), min_size=2, max_size=2, unique=True).map(sorted) for side in size]
        items = st.tuples(st.sampled_from(classes), *spans)
        objects = items.map(lambda item: (item[0], item[1][0] / 4, item[2][0] / 4, item[1][1] / 4, item[2][1] / 4))
        return Picture(
            name, size, [(classes[0], 0.1, 0.1, 7.1, 7.1), *draw(st.lists(objects, max_size=4, unique=True))]
        )

    names = {
        split: draw(st.sets(st.sampled_from(["a", "b.1", "é 猫", "007"]), min_size=1)) for split in ("train", "val")
    }
    return classes, {split: sorted(picture(f"{name} {split}") for name in sorted(names[split])) for split in names}


@given(datasets())
def test_one_dataset_written_in_three_formats_reads_back_the_same(dataset):
    classes, splits = dataset
    with tempfile.TemporaryDirectory() as folder:
        assert understood(yolo_dataset(Path(folder, "yolo"), splits, classes)) == splits
        assert understood(coco_dataset(Path(folder, "coco"), splits, classes)) == splits
        assert understood(voc_dataset(Path(folder, "voc"), splits)) == splits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    for name, layout in {"yolo": yolo_dataset, "voc": voc_dataset, "coco": coco_dataset}.items():
        layout(folder / name)
    labelme_dataset(folder / "labelme")
    cvat_dataset(folder / "cvat", SPLITS)
    return folder


def assert_sound_or_refused(root, file, content):
    original = file.read_bytes()
    try:
        write(file, content)
        with suppress(DetlabError):
            assert json.loads(to_json(inspect_data(root)))["problems"] is not None
        for dataset in read_data(root).splits.values():
            near, far = dataset.boxes[:, :2], dataset.boxes[:, 2:]
            assert (near >= 0).all() and (near < far).all() and (far <= dataset.sizes[dataset.box_images]).all()
            assert (dataset.areas > 0).all() and set(dataset.labels) <= set(range(len(dataset.classes)))
    except DetlabError as error:
        assert str(root) in str(error)
    finally:
        write(file, original)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "file",
    [
        "yolo/labels/train/a.txt",
        "yolo/data.yaml",
        "voc/Annotations/a.xml",
        "labelme/train/a.json",
        "cvat/annotations.xml",
        "voc/ImageSets/Main/train.txt",
        "coco/annotations/instances_train2017.json",
    ],
)
@pytest.mark.slow
@settings(max_examples=60)
@given(EDITS)
def test_a_mangled_file_gives_sound_boxes_or_a_clear_error(folder, file, edits):
    content = (folder / file).read_bytes()
    for place, length, scrap in edits:
        start = place % (len(content) + 1)
        content = content[:start] + scrap + content[start + length :]
    assert_sound_or_refused(folder / file.partition("/")[0], folder / file, content)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(max_examples=100)
@given(st.sampled_from(["images", "categories", "annotations"]), st.integers(0, 9), JSON_VALUES)
def test_any_value_in_any_coco_field_gives_sound_boxes_or_a_clear_error(folder, section, field, value):
    content = coco_content(TRAIN)
    item = content[section][0]
    fields = [*item, "area", "iscrowd"]
    item[fields[field % len(fields)]] = value
    file = folder / "coco/annotations/instances_train2017.json"
    assert_sound_or_refused(folder / "coco", file, json.dumps(content))
