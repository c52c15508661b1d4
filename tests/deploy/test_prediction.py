import json
import os
import re
import shutil
import signal
import weakref
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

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
from detlab.deploy.annotation import annotate
from detlab.deploy.prediction_files import PredictionWriter
from detlab.deploy.sources import find_items, frames_of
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


def write_video(path, frames, codec="FFV1"):  # which is lossless
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 12, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_its_detections_are_those_of_val(trained, shapes, val_images, tmp_path):
    predictor = detlab.Predictor(trained, conf=CONF, amp="off")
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
        for frame in frames_of(find_items([opened, deep]), pytest.fail):
            np.testing.assert_array_equal(frame.pixels, read_image(tmp_path / "scan.png"))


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
    assert records == [each.record() | {"checksum": zlib.crc32(each.file.read_bytes())} for each in result.predictions]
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


def test_every_object_is_reported_unless_the_user_sets_a_cap(trained, image):
    options = {"imgsz": 384, "conf": 0, "iou": 1}
    assert len(detlab.Predictor(trained, **options)(image)[0].scores) == 48**2 + 24**2
    assert len(detlab.Predictor(trained, **options, max_detections=1200)(image)[0].scores) == 1200


@pytest.mark.parametrize("damage", ["none", "middle", "end"])
@pytest.mark.parametrize(
    ("suffix", "codec"), [("avi", "MJPG"), ("mkv", "MJPG"), ("mkv", "mp4v"), ("mp4", "mp4v"), ("wmv", "WMV2")]
)
def test_a_video_that_loses_a_few_frames_is_named_with_the_count(suffix, codec, damage, tmp_path):
    path, errors = tmp_path / f"clip.{suffix}", []
    write_video(path, np.random.default_rng(0).integers(0, 256, (200, 48, 64, 3), np.uint8), codec)
    content = bytearray(path.read_bytes())
    size = len(content)
    if damage == "middle":
        content[size // 2 : size // 2 + size // 25] = bytes(size // 25)
    path.write_bytes(content[: size * 95 // 100] if damage == "end" else content)
    frames = len(list(frames_of(find_items(path), errors.append)))
    if damage == "none":
        assert (frames, errors) == (200, [])
    elif (suffix, damage) == ("mp4", "end"):  # its index is at the end
        assert "no frame can be decoded" in str(errors[0])
    else:
        assert 160 < frames < 200 and re.search(f"Only {frames} (of its 200 )?frames", str(errors[0]))


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_each_frame_of_an_animation_is_predicted(suffix, predictor, trained, val_images, tmp_path):
    first, *others = frames = [Image.open(file).convert("P").convert("RGB") for file in val_images[:3]]
    first.save(tmp_path / f"clip.{suffix}", save_all=True, append_images=others, lossless=True, duration=100)
    result = detlab.predict(trained, tmp_path, conf=CONF, out=tmp_path / "out")
    assert [prediction.frame for prediction in result.predictions] == [0, 1, 2]
    for ours, expected in zip(result.predictions, predictor(frames), strict=True):
        assert_same(ours, expected)
    assert frames_in(tmp_path / "out/pictures/clip.mp4") == 3


def test_images_in_other_formats_are_named(trained, image, tmp_path):
    for name in ("a.jp2", "b.ppm", "c.tga", "d.png"):
        Image.fromarray(image).save(tmp_path / name)
    result = detlab.predict(trained, tmp_path)
    assert result.images == 1
    assert result.unreadable == [
        f"{tmp_path / name}: detlab does not read this format. Convert it to PNG."
        for name in ("a.jp2", "b.ppm", "c.tga")
    ]


def frames_in(video):
    return len(list(frames_of(find_items(video), pytest.fail)))


@pytest.fixture
def command(trained, val_images, tmp_path):
    """It predicts on a photo, a video of 40 frames and another photo, and takes the name of --out."""
    (source := tmp_path / "source").mkdir()
    write_video(source / "b.avi", [read_image(file) for file in val_images] * 5)
    for name in ("a.jpg", "c.jpg"):
        shutil.copy(val_images[0], source / name)
    words = ["predict", f"--weights={trained}", f"--source={source}", f"--conf={CONF}", "--batch=1"]
    return lambda out, *more: main([*words, f"--out={tmp_path / out}", *more])


def assert_kept_and_continues(command, out):
    done = json.loads((out / "predictions.json").read_text())
    assert 1 < len(done) < 41 and frames_in(out / "pictures/b.mp4") >= len(done) - 1
    assert command(out) == command(out, "--resume", "--iou=0.1") == 2
    assert command(out, "--resume") == command("whole") == 0
    ours, whole = (
        {f.relative_to(top): content for f, content in contents(top).items()} for top in (out, out.parent / "whole")
    )
    assert ours.keys() == whole.keys() and frames_in(out / "pictures/b.mp4") == 40
    assert all(ours[file] == whole[file] for file in whole if file.suffix != ".mp4")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_is_done(number, command, tmp_path, monkeypatch, capsys):
    save = PredictionWriter.save

    def save_and_signal(self, frame, prediction):
        save(self, frame, prediction)
        if frame.index == 20:
            signal.raise_signal(number)

    with monkeypatch.context() as patches:
        patches.setattr(PredictionWriter, "save", save_and_signal)
        assert command("out") == 128 + number
    assert "Stopped after 22 images" in capsys.readouterr().err
    assert_kept_and_continues(command, tmp_path / "out")


def test_a_full_disk_keeps_what_is_done(command, tmp_path, monkeypatch, capsys):
    room = iter([2**30] * 20)
    with monkeypatch.context() as patches:
        patches.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(room, 1000)))
        assert command("out") == 2
    assert "the disk is full. What was done is kept" in capsys.readouterr().err
    assert_kept_and_continues(command, tmp_path / "out")


def test_the_json_stays_whole_when_it_cannot_grow(command, tmp_path):
    resource = pytest.importorskip("resource")
    assert command("whole", "--no-pictures") == 0
    whole, limits = (tmp_path / "whole/predictions.json").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        with pytest.raises(DetlabError, match="File too large"):
            weights = json.loads((tmp_path / "whole/predict_settings.json").read_text())["weights"]
            detlab.predict(weights, tmp_path / "source", conf=CONF, batch=1, out=tmp_path / "out", pictures=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 10 < len(json.loads((tmp_path / "out/predictions.json").read_text())) < 42
    assert command("out", "--no-pictures", "--resume") == 0
    assert (tmp_path / "out/predictions.json").read_bytes() == whole


def test_resuming_on_other_files_is_refused(command, tmp_path, capsys):
    assert command("out") == 0
    (tmp_path / "source/a.jpg").rename(tmp_path / "source/a.png")
    assert command("out", "--resume") == 2
    assert "begun on other files" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.jpg", "b.avi"])
def test_resuming_on_other_content_is_refused(name, command, tmp_path, capsys):
    assert command("out", "--no-pictures") == 0
    (file := tmp_path / "source" / name).write_bytes(file.read_bytes()[:-1] + b"x")
    assert command("out", "--no-pictures", "--resume") == 2
    assert f"{name} is not the file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("new", "mine"), [("a.jpg", "labels/d.txt"), ("a.jpg", "pictures/d.jpg"), ("b.avi", "pictures/d.mp4")]
)
def test_resuming_replaces_no_file_of_the_users(new, mine, command, tmp_path):
    assert command("out") == 0
    shutil.copy(file := tmp_path / "source" / new, file.with_stem("d"))
    (mine := tmp_path / "out" / mine).write_text("Mine.")
    assert command("out", "--resume") == 2
    assert mine.read_text() == "Mine."
    mine.unlink()
    assert command("out", "--resume") == 0


def test_a_cut_stream_that_states_no_length_is_named(tmp_path):
    video = cv2.VideoWriter(str(file := tmp_path / "a.ts"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (128, 128))
    for pixels in np.random.default_rng(0).integers(0, 256, (30, 128, 128, 3), np.uint8):
        video.write(pixels)
    video.release()
    assert frames_in(file) == 30
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 6 // 10])
    errors = []
    read = len(list(frames_of(find_items(file), errors.append)))
    assert read < 30 and f"Only {read} frames were read" in str(errors[0])


@pytest.mark.parametrize("place", ["images", "images/train", "images/val/new"])
def test_a_datasets_images_are_no_place_for_the_output(place, trained, shapes, val_images, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    before = contents(data)
    with pytest.raises(DetlabError, match="holds a dataset's images"):
        detlab.predict(trained, val_images, out=data / place)
    assert contents(data) == before


def test_a_name_that_no_font_has_is_drawn_as_its_number(predictor, image):
    (found,) = predictor(image)
    unknown = replace(found, classes=("\U000e01f0",) * len(found.labels))
    numbered = replace(found, classes=tuple(f"class {label}" for label in found.labels))
    np.testing.assert_array_equal(annotate(image, unknown), annotate(image, numbered))
    assert (annotate(image, unknown) != annotate(image, found)).any()
