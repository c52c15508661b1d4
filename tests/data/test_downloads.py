import functools
import hashlib
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from detlab.cfg.shipped import shipped
from detlab.cfg.yaml_files import read_yaml, write_yaml
from detlab.cli.main import main
from detlab.data import downloads
from detlab.data.downloads import download_dataset
from detlab.utils.errors import DetlabError
from tests.data.written import SPLITS, TRAIN, VAL, coco_dataset, refused, understood, voc_dataset, write

CONTENTS = {  # of each archive that the shipped configs name, in the layout of the real one
    "bccd": [lambda root: voc_dataset(root / "BCCD_Dataset-master/BCCD", SPLITS | {"test": []})],
    "coco": [
        coco_dataset,
        lambda root: write(root / "val2017/.keep", ""),
        lambda root: write(root / "train2017/.keep", ""),
    ],
    "voc": [
        lambda root: voc_dataset(root / "VOCdevkit/VOC2007", {"trainval": TRAIN[:1]}),
        lambda root: voc_dataset(root / "VOCdevkit/VOC2007", {"test": VAL}),
        lambda root: voc_dataset(root / "VOCdevkit/VOC2012", {"trainval": TRAIN[1:]}),
    ],
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server on loopback, and copies of the shipped configs that point at it."""
    served, requests, configs = tmp_path / "served", [], {}

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as http:
        for name, path in shipped("datasets").items():
            config = read_yaml(path)
            for archive, fill in zip(config["archives"], CONTENTS[name], strict=True):
                file = Path(archive["url"])
                fill(tmp_path / file.stem)
                packed = Path(shutil.make_archive(served / file.stem, file.suffix[1:], tmp_path / file.stem))
                archive["url"] = f"http://127.0.0.1:{http.server_port}/{file.name}"
                if "checksum" in archive:
                    archive["checksum"] = f"md5:{hashlib.md5(packed.read_bytes()).hexdigest()}"
            configs[name] = tmp_path / f"{name}.yaml"
            write_yaml(configs[name], config)
        monkeypatch.setattr(downloads, "shipped", lambda _: configs)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(folder=served, requests=requests)
        http.shutdown()


@pytest.mark.parametrize("name", CONTENTS)
def test_a_shipped_dataset_is_fetched_once_and_then_opens(server, tmp_path, name):
    assert main(["check", "--data", str(tmp_path / "data"), "--download", name]) == 0
    assert understood(tmp_path / "data") == SPLITS
    assert download_dataset(name, tmp_path / "data") == tmp_path / "data/data.yaml"
    assert len(server.requests) == len(CONTENTS[name])
    assert not (tmp_path / "data" / downloads.ARCHIVES_FOLDER).exists()


def test_nothing_is_fetched_unasked(server, tmp_path):
    assert "--download coco" in refused(tmp_path / "nowhere/coco")
    assert not server.requests


def test_a_failed_download_is_one_message_and_the_next_keeps_what_had_arrived(server, tmp_path):
    archive = server.folder / "train2017.zip"
    content = archive.read_bytes()
    archive.unlink()
    with pytest.raises(DetlabError, match=r"train2017\.zip: cannot be downloaded: 404"):
        download_dataset("coco", tmp_path / "data")
    write(archive, content[:-1])
    with pytest.raises(DetlabError, match="checksum"):
        download_dataset("coco", tmp_path / "data")
    write(archive, content)
    assert understood(download_dataset("coco", tmp_path / "data")) == SPLITS
    assert server.requests.count("/val2017.zip") == 1


def test_a_page_in_place_of_an_archive_is_refused(server, tmp_path):
    write(server.folder / "master.zip", "<html>Sign in to the network</html>")
    with pytest.raises(DetlabError, match="not a sound archive"):
        download_dataset("bccd", tmp_path / "data")


def test_an_unknown_name_and_a_folder_in_use_are_refused(server, tmp_path):
    with pytest.raises(DetlabError, match="Did you mean 'coco'"):
        download_dataset("cocoo", tmp_path / "data")
    with pytest.raises(DetlabError, match="holds other files"):
        download_dataset("coco", write(tmp_path / "data/mine.txt", "").parent)
    assert not server.requests
