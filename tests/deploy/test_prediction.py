import json
import os
import shutil
import weakref
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import detlab
from detlab.cli.main import main
from detlab.data.images import read_image
from detlab.data.readers import read_data
from detlab.deploy.sources import find_items
from detlab.utils.errors import DetlabError

CONF = 0.03


@pytest.fixture(scope="module")
def predictor(trained):
    return detlab.Predictor(trained, conf=CONF, batch=3)


@pytest.fixture(scope="module")
def image(val_images):
    return read_image(val_images[0])


def assert_same(first, second, scale=1):
    assert first.classes == second.classes != ()
    np.testing.assert_allclose(first.boxes, second.boxes * scale, atol=0.01)


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 12, frames[0].shape[1::-1])  # lossless
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_its_detections_are_those_of_val(predictor, trained, shapes, val_images, tmp_path):
    detlab.val(trained, shapes, conf=CONF, out=tmp_path)
    scored = json.loads((tmp_path / "predictions.json").read_text())
    images = json.loads((tmp_path / "ground_truth.json").read_text())["images"]
    for entry, prediction in zip(images, predictor(val_images), strict=True):
        best = max((row for row in scored if row["image_id"] == entry["id"]), key=lambda row: row["score"])
        left, top, width, height = best["bbox"]
        np.testing.assert_allclose(prediction.boxes[0], [left, top, left + width, top + height], atol=0.01)
        assert prediction.scores[0] == pytest.approx(best["score"], abs=1e-5)


def test_every_kind_of_source_gives_the_same(predictor, val_images, image):
    tensor, opaque = torch.from_numpy(image).permute(2, 0, 1), np.dstack([image, np.full(image.shape[:2], 255, "u1")])
    sources = [str(val_images[0]), image, image / 255, opaque, Image.fromarray(image), tensor, (tensor / 255)[None]]
    expected, *others = predictor([val_images[0], *sources])
    assert len(others) == len(sources)
    for other in others:
        assert_same(other, expected)


def test_sixteen_bits_give_the_pixels_of_their_file(image, tmp_path):
    deep = image[..., 0].astype(np.uint16) * 257
    Image.fromarray(deep).save(tmp_path / "scan.png")
    with Image.open(tmp_path / "scan.png") as opened:
        for item in find_items([opened, deep]):
            np.testing.assert_array_equal(item.content, read_image(tmp_path / "scan.png"))


def test_boxes_are_in_the_pixels_of_the_upright_original(predictor, image, tmp_path):
    wide = image[:40]
    large = Image.fromarray(wide.repeat(3, axis=0).repeat(3, axis=1))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    turned, plain = predictor([tmp_path / "phone.png", wide])
    assert turned.size == large.size
    assert_same(turned, plain, scale=3)


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 64)), min_size=1, max_size=7))
def test_neighbours_in_a_batch_change_nothing(predictor, image, sizes):
    crops = [image[:height, :width] for width, height in sizes]
    for together, crop in zip(predictor(crops), crops, strict=True):
        (alone,) = predictor(crop)
        assert together.size == crop.shape[1::-1]
        np.testing.assert_allclose(together.scores[:3], alone.scores[:3], atol=1e-4)
        assert ((together.boxes >= 0) & (together.boxes <= together.size * 2)).all()


@pytest.mark.parametrize("wrap", [iter, lambda camera: camera], ids=["iterator", "iterable"])
def test_an_endless_source_is_streamed(wrap, predictor, image):
    made = []

    class Camera:
        def __iter__(self):
            while len(made) < 100:
                made.append(None)
                yield image

    stream = predictor.stream(wrap(Camera()))
    first = weakref.ref(next(stream))
    for _ in range(29):
        next(stream)
    assert len(made) <= 30 + 2 * predictor.batch
    assert first() is None


def test_the_files_of_a_folder(trained, val_images, image, tmp_path):
    source, out = tmp_path / "photos", tmp_path / "photos/out"
    (source / "deep").mkdir(parents=True)
    for name, original in zip(("a.jpg", "a.PNG", "deep/a.jpg", "照片.v2.jpg", "._a.jpg"), val_images, strict=False):
        shutil.copy(original, source / name)
    before = contents(source)
    result = detlab.predict(trained, source, conf=CONF, out=out, save_conf=True)

    records = json.loads((out / "predictions.json").read_text())
    assert [record["name"] for record in records] == ["a", "a.jpg", "deep/a", "照片.v2"]
    assert records == [prediction.record() for prediction in result.predictions]
    assert sum(result.objects.values()) == sum(len(record["detections"]) for record in records)
    for found in result.predictions:
        label, *box, score = np.loadtxt(out / f"labels/{found.name}.txt", ndmin=2).T
        centres, sizes = np.transpose(box[:2]) * found.size, np.transpose(box[2:]) * found.size
        np.testing.assert_allclose(np.hstack([centres - sizes / 2, centres + sizes / 2]), found.boxes, atol=0.01)
        np.testing.assert_allclose([label, score], [found.labels, found.scores], atol=1e-6)
        drawn = read_image(out / f"pictures/{found.name}.jpg").astype(int)
        assert np.abs(drawn - read_image(found.file)).mean() > 5
    assert before.items() <= contents(source).items()

    written = contents(source)
    with pytest.raises(DetlabError, match="never overwritten"):
        detlab.predict(trained, source, out=out)
    assert contents(source) == written


def test_a_folder_gives_all_of_its_own_images_and_no_others(trained, val_images, tmp_path):
    source = tmp_path / "photos"
    for name in ("photos/pictures/a.jpg", "photos/@eaDir/thumbnail.jpg", "elsewhere/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(val_images[0], tmp_path / name)
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    (source / "loop").symlink_to(source)
    (source / "phone.HEIC").write_bytes(b"ftypheic")
    for out in ("first", "second"):
        result = detlab.predict(trained, source, out=source / out)
        assert [found.name for found in result.predictions] == ["linked/b", "pictures/a"]
        assert [message.partition(": ")[0] for message in result.unreadable] == [str(source / "phone.HEIC")]
    assert len(find_items(source / "first/pictures")) == 2


def test_a_dataset_is_no_place_for_the_output(trained, shapes, val_images):
    with pytest.raises(DetlabError, match="already holds labels"):
        detlab.predict(trained, val_images, out=shapes.parent)


@given(st.lists(st.sampled_from(["a.jpg", "A.JPG", "a.png", "a.jpg.png", "a-2.jpg", "1.array.jpg", None]), min_size=1))
def test_no_two_sources_share_a_name(tmp_path_factory, image, names):
    folder = tmp_path_factory.getbasetemp()
    for name in filter(None, names):
        (folder / name).touch()
    items = find_items([folder / name if name else image for name in names])
    assert len({item.name.casefold() for item in items}) == len(names)


def test_a_video_is_predicted_frame_by_frame(predictor, trained, val_images, tmp_path):
    frames = [cv2.resize(read_image(file), (64, 48)) for file in val_images[:5]]
    write_video(tmp_path / "clip.avi", frames)
    shutil.copy(tmp_path / "clip.avi", tmp_path / "copy.avi")
    result = detlab.predict(trained, tmp_path, conf=CONF, out=tmp_path / "out")
    assert [prediction.frame for prediction in result.predictions] == [*range(5), *range(5)]
    for ours, expected in zip(result.predictions, predictor(frames), strict=False):
        assert_same(ours, expected)
    for name in ("clip", "copy"):
        video = cv2.VideoCapture(str(tmp_path / f"out/pictures/{name}.mp4"))
        assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (5, 12)
        assert len(list((tmp_path / f"out/labels/{name}.frames").iterdir())) == 5


def test_a_video_with_fewer_frames_than_its_nominal_rate_is_whole(predictor, image, tmp_path):
    """As from a screen recorder. Matroska has no count of frames, so OpenCV multiplies the duration by that rate."""
    path = tmp_path / "clip.mkv"
    write_video(path, [image] * 12)
    twelfth, sixtieth = (b"\x23\xe3\x83\x84" + (10**9 // rate).to_bytes(4) for rate in (12, 60))  # DefaultDuration
    path.write_bytes(path.read_bytes().replace(twelfth, sixtieth))
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) > 20
    assert len(predictor(path)) == 12


def test_unreadable_files_are_named_and_the_rest_are_predicted(trained, val_images, image, tmp_path, capsys):
    source = tmp_path / "photos"
    source.mkdir()
    shutil.copy(val_images[0], source / "z-good.jpg")
    (source / "empty.jpg").touch()
    (source / "half.jpg").write_bytes(val_images[0].read_bytes()[: val_images[0].stat().st_size * 3 // 4])
    (source / "text.mp4").write_text("not a video")
    write_video(source / "cut.avi", [image] * 20)
    os.truncate(source / "cut.avi", (source / "cut.avi").stat().st_size // 2)

    command = ["predict", f"--weights={trained}", "--source", str(source), "--batch=1", "--json"]
    assert main([*command, f"--out={tmp_path / 'out'}"]) == 2
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    for name, message in zip(
        ("cut.avi", "empty.jpg", "half.jpg", "text.mp4"), sorted(result["unreadable"]), strict=True
    ):
        assert name in message
        assert message in printed.err
    assert result["predictions"][-1]["name"] == "z-good"
    assert (tmp_path / "out/pictures/z-good.jpg").is_file()


def test_the_command_writes_under_runs(trained, val_images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["predict", f"--weights={trained}", "--source", *map(str, val_images[:2]), "--no-pictures"]) == 0
    assert "Images: 2" in capsys.readouterr().out
    assert {file.name for file in Path("runs/predict").glob("[!.]*")} == {
        "labels",
        "predictions.json",
        "predict_settings.json",
    }


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.jpg", {}, "no such file"),
        (".", {}, "holds no image"),
        ("notes.txt", {}, r"notes\.txt: the file is damaged"),
        ([], {}, "no image"),
        (0, {}, "Cannot predict on 0"),
        (np.zeros((3, 64, 64), np.uint8), {}, r"\[H, W, 3\]"),
        (np.full((64, 64, 3), 200.0), {}, "floats from 0 to 1"),
        (torch.zeros(3, 64, 64), {"conf": 25}, "conf is 25"),
        (torch.zeros(3, 64, 64), {"imgsz": 0}, "imgsz is 0"),
    ],
)
def test_mistakes(source, options, message, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("words")
    with pytest.raises(DetlabError, match=message):
        detlab.predict(trained, source, **options)


def test_output_inside_a_dataset_does_not_become_data(trained, shapes, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data", ignore=shutil.ignore_patterns("*.yaml"))
    before = read_data(data).splits
    detlab.predict(trained, data / "images", out=data / "runs/predict")
    assert all(split.fingerprint() == before[name].fingerprint() for name, split in read_data(data).splits.items())
