import numpy as np
import pytest

from detlab.data.readers import read_data
from tests.data.written import refused, understood, write, yolo_dataset

FACE = "0 .5 .5 .2 .3 .45 .45 .55 .45 .5 .5 .46 .58 .54 .58\n"


@pytest.fixture
def label(tmp_path):
    return yolo_dataset(tmp_path) / "labels/train/a.txt"


def rows(table):
    return "".join(f"0 {' '.join(f'{value:.6f}' for value in row)}\n" for row in table)


def random_box(random):
    sides = random.uniform(0.05, 0.4, 2)
    return np.r_[random.uniform(sides / 2, 1 - sides / 2), sides]


def settle(root, line):
    write(root / "data.yaml", (root / "data.yaml").read_text() + line)
    return understood(root)["train"][0].objects


@pytest.mark.parametrize(
    ("line", "box"), [("kpt_shape: [5, 2]", (32, 14, 48, 26)), ("polygons: true", (16, 12, 44, 23.2))]
)
def test_landmarks_stop_until_the_yaml_settles_them(tmp_path, label, line, box):
    write(label, FACE)
    message = refused(tmp_path, skip_bad=True)
    assert f"{label}, line 1: may be a box with keypoints" in message and line in message
    assert settle(tmp_path, line) == [("cat", *box)]


@pytest.mark.parametrize(("count", "width"), [(1, 2), (2, 2), (4, 2), (21, 2), (68, 2), (4, 3)])
def test_any_number_of_keypoints_is_noticed(tmp_path, label, count, width):
    random, table = np.random.default_rng(count), []
    for box in (random_box(random) for _ in range(20)):
        points = box[:2] + random.uniform(-0.5, 0.5, (count, 2)) * box[2:]
        table.append(np.r_[box, np.c_[points, np.ones(count)][:, :width].ravel()])
    write(label, rows(table))
    assert f"kpt_shape: [{count}, {width}]" in refused(tmp_path)


@pytest.mark.parametrize(("boxes", "between"), [(2, ""), (3, ""), (3, " "), (2, " "), (6, "")])
def test_rows_that_have_run_together_stop(tmp_path, label, boxes, between):
    random = np.random.default_rng(boxes)
    for _ in range(5):
        write(label, rows(random_box(random) for _ in range(boxes)).strip().replace("\n", between))
        message = refused(tmp_path)
        assert f"{label}, line 1: " in message and "run together" in message


@pytest.mark.parametrize("spread", [0, 0.25])
@pytest.mark.parametrize("corners", [(4, 5), (6, 7), (3, 30)])
def test_real_polygons_and_rotated_boxes_open_even_at_the_centre(tmp_path, label, corners, spread):
    random, table = np.random.default_rng(0), []
    for count in random.integers(*corners, 200):
        turns = random.uniform(0, 7) + np.arange(count) * 2 * np.pi / count
        radii = random.uniform(0.05, 0.2) * random.uniform(1 if corners[0] == 4 else 0.6, 1, (count, 1))
        table.append((0.5 + random.uniform(-spread, spread, 2) + radii * np.c_[np.cos(turns), np.sin(turns)]).ravel())
    write(label, rows(table))
    expected = [[*row.reshape(-1, 2).min(0) * (80, 40), *row.reshape(-1, 2).max(0) * (80, 40)] for row in table]
    np.testing.assert_allclose(read_data(tmp_path).splits["train"].boxes[:200], expected, atol=1e-4)


@pytest.mark.parametrize("reach", [0.4, 0.7])
def test_one_keypoint_on_large_central_objects_is_no_triangle(tmp_path, label, reach):
    random = np.random.default_rng(0)
    centres, sides = random.uniform(0.45, 0.55, (40, 2)), random.uniform(0.45, 0.6, (40, 2))
    write(label, rows(np.c_[centres, sides, centres + sides * random.uniform(-reach, reach, (40, 2))]))
    assert "kpt_shape: [1, 2]" in refused(tmp_path)
    assert len(understood(tmp_path, version=1)["train"][0].objects) == 40


def test_triangles_that_cannot_be_boxes_open(tmp_path, label):
    write(label, "0 .5 .5 .6 .5 .5 .6\n0 .8 .8 .9 .8 .8 .9\n")
    assert understood(tmp_path)["train"][0].objects == [("cat", 40, 20, 48, 24), ("cat", 64, 32, 72, 36)]
