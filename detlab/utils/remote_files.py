"""Weights that are given as an https address, downloaded once into the cache."""

import hashlib
import os
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from platformdirs import user_cache_path

from detlab.utils.console import log
from detlab.utils.errors import DetlabError

ADDRESS = re.compile(r"(https?):/+", re.IGNORECASE)  # Path() leaves one of the two slashes
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")


def cache_root() -> Path:
    return Path(os.environ.get("DETLAB_CACHE") or user_cache_path("detlab"))


def local_file(weights: str | Path) -> Path:
    """Return a path as it is, and for an address its file in the cache, which is downloaded if it is not there."""
    text = weights.as_posix() if isinstance(weights, Path) else os.fspath(weights)
    if not (scheme := ADDRESS.match(text)):
        return Path(weights)
    url = f"{scheme[1].lower()}://{text[scheme.end() :]}"
    shown = without_secrets(url)
    try:
        parts = urlsplit(url)
    except ValueError:
        raise DetlabError(f"{shown}: not a well-formed address. Copy it again.") from None
    if not _is_safe(url):
        raise DetlabError(f"{shown}: plain http could be altered on the way. Give an https address.")
    name = re.sub(r"[^\w.+-]", "_", PurePosixPath(unquote(parts.path)).name)[-100:]
    if not name.lower().endswith(SUFFIXES):
        raise DetlabError(f"{shown}: the address must name a file that ends in {', '.join(SUFFIXES)}.")

    key = hashlib.sha256(f"{shown}?{parts.query}".encode()).hexdigest()[:16]
    file = cache_root() / "weights" / key / name
    if not file.is_file():
        _download(url, file)
    return file


def without_secrets(text: str) -> str:
    """Take the user, the password and the query out of an address in `text`, such as a word of a command line."""
    return re.sub(r"(https?:/+)(?:[^/?#]*@)?([^?#]*).*", r"\1\2", text, flags=re.IGNORECASE | re.DOTALL)


def _is_safe(url: str) -> bool:
    parts = urlsplit(url)
    plain_host = "\\" not in parts.netloc  # where a backslash stands, urlsplit and urllib3 find different hosts
    return parts.scheme == "https" or bool(plain_host and LOOPBACK.fullmatch(parts.hostname or ""))


def _download(url: str, file: Path) -> None:
    """Fetch into a temporary file, which pooch renames once it is whole. pooch is not told the address's secrets."""
    import pooch  # type: ignore[import-untyped]

    shown = without_secrets(url)

    def check(response: Any, **_: Any) -> None:
        if response.is_redirect and not _is_safe(urljoin(response.url, response.headers["location"])):
            raise DetlabError(f"{shown}: it redirects to plain http, which could be altered on the way.")
        if not response.ok:
            raise DetlabError(f"{shown}: the server answers with status {response.status_code}. Check the address.")
        if not response.is_redirect and response.headers.get("content-type", "").startswith("text/html"):
            raise DetlabError(f"{shown}: a web page, not weights. Give the address of the file itself.")

    def fetch(_: str, temporary: str, owner: Any) -> None:
        pooch.HTTPDownloader(chunk_size=2**20, hooks={"response": check})(url, temporary, owner)
        if not _is_whole(temporary, file.suffix.lower()):
            raise DetlabError(f"{shown}: the download is cut short, or is not a {file.suffix} file. Try again.")

    log.info(f"Downloading {shown} to {file.parent}")
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(shown, None, file.name, file.parent, downloader=fetch)
    except (OSError, ValueError) as error:  # whose text would quote the query
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise DetlabError(
            f"{shown}: cannot be downloaded to {file.parent} ({reason}). Try again, or give the path of a copy."
        ) from None


def _is_whole(path: str, suffix: str) -> bool:
    """Tell whether a file has its format's ending, since a server need not say how many bytes it will send."""
    from safetensors import SafetensorError, safe_open

    if suffix != ".safetensors":
        return suffix == ".onnx" or zipfile.is_zipfile(path)
    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False
