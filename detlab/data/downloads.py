"""The shipped datasets, fetched only when the user asks."""

import tarfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pooch  # type: ignore[import-untyped]

from detlab.cfg.schema import Schema
from detlab.cfg.shipped import shipped
from detlab.cfg.yaml_files import read_yaml, write_yaml
from detlab.utils.console import log, progress_bar
from detlab.utils.errors import DetlabError, suggest

ARCHIVES_FOLDER = ".archives"  # hidden, so that the readers pass over it


class Archive(Schema):
    url: str
    checksum: str | None = None
    """As `md5:...` or `sha256:...`."""


@dataclass
class _Progress:
    """The little of tqdm's interface that pooch drives."""

    show: Callable[[float], None]
    total: int = 0
    done: int = 0

    def update(self, count: int) -> None:
        self.done += count
        self.show(self.done / self.total if self.total else 0)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        self.show(1)


def download_dataset(name: str, folder: Path) -> Path:
    """Fetch and unpack a shipped dataset into `folder`, and return the dataset YAML that is written there last.

    A second call does nothing. After an interruption, it keeps the archives that had arrived whole.
    """
    configs = shipped("datasets")
    if name not in configs:
        raise DetlabError(f"No shipped dataset is named '{name}'. {suggest(name, configs)}")
    config, target, store = read_yaml(configs[name]), folder / "data.yaml", folder / ARCHIVES_FOLDER
    archives = [Archive.parse(item, str(configs[name])) for item in config.pop("archives")]
    if target.is_file() and read_yaml(target) == config:
        return target
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    if target.exists() or not (is_free or store.is_dir()):
        raise DetlabError(f"{folder}: holds other files. Download '{name}' into a new or empty folder.")

    files = [_fetch(archive, store) for archive in archives]
    for file in files:
        _unpack(file, folder)
    write_yaml(target, config)
    for file in files:
        file.unlink()
    if not any(store.iterdir()):
        store.rmdir()
    return target


def _fetch(archive: Archive, store: Path) -> Path:
    name = archive.url.rpartition("/")[2]
    log.info(f"Downloading {archive.url}")
    pooch.get_logger().setLevel("WARNING")
    with progress_bar(name) as show:
        downloader = pooch.HTTPDownloader(progressbar=_Progress(show), chunk_size=2**20)
        try:
            return Path(pooch.retrieve(archive.url, archive.checksum, name, store, downloader=downloader))
        except ValueError as error:
            raise DetlabError(f"{archive.url}: the download does not have its checksum. Try again.") from error
        except OSError as error:
            advice = f"Try again, or fetch it by other means and put it in {store}."
            raise DetlabError(f"{archive.url}: cannot be downloaded: {error}. {advice}") from error


def _unpack(file: Path, folder: Path) -> None:
    log.info(f"Unpacking {file.name}")
    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(file) as packed:
                packed.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        file.unlink()
        raise DetlabError(f"{file}: not a sound archive ({error}). Try again.") from error
    except OSError as error:
        raise DetlabError(f"{folder}: cannot be written: {error.strerror}.") from error
