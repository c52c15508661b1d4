import shutil

import pytest

from detlab.data.readers import read_data
from tests.data.written import CLASSES, SPLITS, refused, understood, write, yolo_dataset

PATHS = "train: images/train\nval: images/val\n"
NAMES = "names: [cat, dog, owl]\n"


@pytest.fixture
def root(tmp_path):
    return yolo_dataset(tmp_path / "datasets/pets")


@pytest.mark.parametrize(
    "paths",
    [
        "train: /Users/someone/pets/images/train\nval: /Users/someone/pets/images/val/\n",
        "train: C:\\data\\pets\\images\\train\nval: 'C:\\data\\pets\\images\\val'\n",
        "train: ../images/train\nval: ../images/val\n",
        "train: pets-2/images/train\nvalid: pets-2/images/val\n",
        f"path: /content/drive/pets\n{PATHS}",
    ],
)
def test_paths_from_elsewhere_are_found_beside_the_yaml_and_that_is_said(root, paths):
    config = write(root / "data.yaml", paths + NAMES)
    assert understood(config) == SPLITS
    assert sum(f"so {root}/images/" in note for note in read_data(config).notes) == 2


@pytest.mark.parametrize(("place", "path"), [("", "datasets/pets"), ("yolov5/data", "../datasets/pets")])
def test_path_leads_from_a_yaml_that_is_kept_elsewhere(root, tmp_path, place, path):
    assert understood(write(tmp_path / place / "pets.yaml", f"path: {path}\n{PATHS}{NAMES}")) == SPLITS


def test_a_path_that_fits_two_places_is_refused(root):
    shutil.copytree(root / "images", root / "old/images")
    message = refused(write(root / "data.yaml", f"train: /home/me/old/images/train\nval: images/val\n{NAMES}"))
    assert f"could be {root}/old/images/train or {root}/images/train" in message


def test_a_lost_split_is_not_taken_for_the_folder_of_all_images(root):
    assert "val is '/x/valid/images'" in refused(write(root / "data.yaml", "train: images\nval: /x/valid/images\n"))


def test_class_names_stay_text(root):
    write(root / "data.yaml", f"{PATHS}names: [no, on, 010, 1.10, null, 猫]\n")
    assert read_data(root).splits["train"].classes == ("no", "on", "010", "1.10", "null", "猫")


def test_without_names_the_classes_are_numbers(root):
    train = read_data(write(root / "data.yaml", f"{PATHS}nc: 4\n")).splits["train"]
    assert (train.classes, train.named) == (("0", "1", "2", "3"), False)


def test_a_download_script_is_never_run(root):
    script = f"download: |\n  open('{root}/ran', 'w')\n"
    assert understood(write(root / "data.yaml", PATHS + NAMES + script)) == SPLITS
    shutil.rmtree(root / "images")
    assert "not found" in refused(root)
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{PATHS}nc: 2\n{NAMES}", "nc is 2, but there are 3 names"),
        (f"{PATHS}nc: three\n{NAMES}", "nc is 'three'"),
        (f"{PATHS}names: cat, dog, owl\n", "names should be a list"),
        (f"{PATHS}names: {{0:cat, 1:dog, 2:owl}}\n", "a space after the colon"),
        (f"{PATHS}nmaes: [cat, dog, owl]\n", "Did you mean 'names'"),
        (f"train: images/train\nvall: images/val\n{NAMES}", "Did you mean 'val'"),
        (f"train: {{images: images/train}}\nval: images/val\n{NAMES}", "train should be a path"),
        (f"train: images/train\nval: images/vla\n{NAMES}", "val is 'images/vla', which is not found"),
        (f"{PATHS}names:\n\t- cat\n", "line 4"),
        (f"{PATHS}names: {'[' * 40}{']' * 40}\n", "limit of 32 levels"),
    ],
)
def test_a_faulty_yaml_is_named_with_its_cause(root, text, cause):
    write(root / "data.yaml", text)
    message = refused(root)
    assert str(root / "data.yaml") in message and cause in message


def test_a_folder_with_two_configs_asks_for_one(root):
    (root / "data.yaml").rename(root / "pets.yaml")
    write(root / "model.yaml", "nc: 80\nbackbone: []\n")
    assert read_data(root).splits["val"].classes == CLASSES
    write(root / "other.yaml", f"{PATHS}names: [a, b, c]\n")
    assert "several dataset configs (other.yaml, pets.yaml)" in refused(root)


def test_a_class_file_may_end_with_blank_lines_but_not_hold_one(root):
    (root / "data.yaml").unlink()
    write(root / "classes.txt", "\ufeffcat \r\ndog\r\nowl\r\n\r\n")
    assert read_data(root).splits["val"].classes == CLASSES
    write(root / "classes.txt", "cat\n\ndog\nowl\n")
    assert "classes.txt, line 2: a blank line" in refused(root)


@pytest.mark.parametrize(
    "train", ["images/train", "/unmounted/day/images/train", "/unmounted/day/other", "{root}/images/train"]
)
def test_one_path_is_not_moved_without_the_others(root, train):
    config = write(root / "data.yaml", f"train: {train.format(root=root)}\nval: /unmounted/night/images/val\n{NAMES}")
    assert f"is not found. It could be {root}/images/val" in refused(config, "val")


@pytest.mark.parametrize("folder", ["images/test", "test/images"])
def test_a_split_that_the_yaml_omits_is_pointed_out(root, folder):
    shutil.copytree(root / "images/val", root / folder)
    message = refused(root, "test")
    assert f"{root}/data.yaml: has no 'test' split" in message and f"`test: {folder}`" in message
    notes = read_data(write(root / "data.yaml", f"train: images/train\n{NAMES}"), ["train"]).notes
    assert f"{root}/images/val: is left out, as {root}/data.yaml has no `val`." in notes


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("# classes\ncat\ndog\nowl\n", CLASSES),
        ("\ufeff## Pets\r\n\r\ncat\r\ndog\r\n# birds\r\nowl\r\n# end", CLASSES),
        *[(f"{line}\ncat\ndog\nowl", CLASSES) for line in ("// a", "; a", "% a", "-- a", "/* a */", "<!-- a -->")],
        ("name\ndate\nphoto\n", ("name", "date", "photo")),
        ("%\n;\n--\n", ("%", ";", "--")),
        ("pin #1\n#2\n#\n", ("pin #1", "#2", "#")),
    ],
)
def test_comments_in_a_class_file_shift_no_name(root, text, classes):
    (root / "data.yaml").unlink()
    write(root / "classes.txt", text)
    assert read_data(root).splits["val"].classes == classes


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("classes.txt", "#classes\ncat\ndog\nowl\n", "line 1: '#classes' may be a comment or a class"),
        *[
            ("classes.txt", f"{line}\ncat\ndog\nowl\n", f"'{line}' may be a comment")
            for line in ("//pets", ";pets", "/*", "REM pets", "-----")
        ],
        *[
            ("classes.txt", f"{line}\ncat\ndog\nowl\n", f"'{line}', may be a heading")
            for line in ("classes", "Class names", "name", "class_name", "pets:", "[pets]", "classes = 3", "3")
        ],
        ("classes.txt", "cat\ndog\ncat\n", "classes 0 and 2 are both named 'cat'"),
        ("data.yaml", "names:\n- pin #1\n- pin #2\n- owl\n", "both named 'pin'. Name them apart. In YAML, ` #`"),
    ],
)
def test_names_with_two_readings_stop_with_the_cause(root, file, text, cause):
    (root / "data.yaml").unlink()
    write(root / file, text)
    assert cause in refused(root)


def test_runs_of_version_1_keep_every_line_of_a_class_file(root):
    write(root / "data.yaml", f"{PATHS}names: classes.txt\n")
    write(root / "classes.txt", "// classes\ncat\ndog\nowl\n")
    assert read_data(root).splits["val"].classes == CLASSES
    assert read_data(root, version=1).splits["val"].classes == ("// classes", *CLASSES)


def write_lists(root, **starts):
    for split, start in starts.items():
        write(root / f"{split}.txt", "".join(f"{start}images/{split}/{name}.jpg\n" for name, *_ in SPLITS[split]))


@pytest.mark.parametrize("start", ["/mnt/night/", "N:\\night\\", "../night/"])
@pytest.mark.parametrize(
    ("train", "other"), [("images/train", ""), ("/mnt/day/images/train", ""), ("train.txt", ""), ("train.txt", "/day/")]
)
def test_a_lists_paths_are_not_moved_without_the_others(root, train, other, start):
    write_lists(root, train=other, val=start)
    listed = "/mnt/day/val.txt" if train.startswith("/") else "val.txt"
    config = write(root / "data.yaml", f"train: {train}\nval: {listed}\n{NAMES}")
    message = refused(config, "val", skip_bad=True)
    assert "val.txt, line 1: " in message and f"is not found. It could be {root}/images/val/d.jpg" in message
    assert understood(config, version=1) == SPLITS


def test_a_moved_list_beside_a_splits_folder_stops_without_a_yaml_too(root):
    (root / "data.yaml").unlink()
    write_lists(root, val="/mnt/night/")
    assert f"is not found. It could be {root}/images/val/d.jpg" in refused(root)


@pytest.mark.parametrize("paths", ["train: train.txt", "path: /mnt/pets\ntrain: images/train"])
def test_lists_that_moved_with_all_other_paths_open_and_that_is_said(root, paths):
    write_lists(root, train="/mnt/pets/", val="/mnt/pets/")
    config = write(root / "data.yaml", f"{paths}\nval: val.txt\n{NAMES}")
    assert understood(config) == SPLITS
    assert f"'/mnt/pets/images/val/d.jpg' is not found, so {root}/images/val/d.jpg" in " ".join(read_data(config).notes)
