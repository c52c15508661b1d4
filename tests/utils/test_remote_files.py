import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path
from traceback import format_exception

import numpy as np
import pytest
from safetensors.numpy import save

from detlab.utils.console import log
from detlab.utils.errors import DetlabError
from detlab.utils.remote_files import local_file, without_secrets


def content_for(address):
    if ".safetensors" in address:
        return save({address: np.ones(100)})
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("address"), address)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        status, headers, share = self.server.answers.pop(0) if self.server.answers else (200, {}, 1)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        content = content_for(self.path)
        self.wfile.write(content[: int(share * len(content))])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Gives each of its `answers` once, as (status, headers, share of the content), and after them whole files."""
    monkeypatch.setenv("DETLAB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answers, server.host = [], [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("path", ["best.pt", "runs/https/best.pt", "https.pt", Path("/no/such.safetensors")])
def test_a_path_stays_as_it_is(path):
    assert local_file(path) == Path(path)


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
def test_an_address_is_fetched_once(name, server):
    url = f"http://{server.host}/{name}"
    file = local_file(url)
    assert (file.name, file.read_bytes()) == (name, content_for(f"/{name}"))
    assert local_file(url) == local_file(Path(url)) == local_file(file) == file
    assert len(server.seen) == 1


def test_addresses_with_one_file_name_do_not_collide(server, tmp_path):
    for address in ("/a/best.pt", "/b/best.pt", "/a/best.pt?version=2", "/..%2F..%2Fbest.pt"):
        file = local_file(f"http://{server.host}{address}")
        assert file.read_bytes() == content_for(address)
        assert file.resolve().parents[1] == tmp_path / "weights"


def test_secrets_reach_only_the_server(server, monkeypatch, capfd):
    monkeypatch.setattr(log, "info", print)
    file = local_file(f"http://me:hidden@{server.host}/best.pt?token=hidden")
    assert server.seen == [("/best.pt?token=hidden", "Basic bWU6aGlkZGVu")]
    output = "".join(capfd.readouterr())
    assert f"http://{server.host}/best.pt" in output
    assert "hidden" not in output + str(file)
    assert without_secrets("--weights=https://me:a@b@host/x.pt?token=1") == "--weights=https://host/x.pt"


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, {}, 1), "status 404"),
        ((200, {"Content-Length": "9999"}, 0.5), "cannot be downloaded|cut short"),
        ((200, {}, 0.5), "cut short"),
        ((200, {"Content-Type": "text/html; charset=utf-8"}, 1), "a web page"),
    ],
)
def test_a_failed_download_leaves_nothing(name, answer, message, server, tmp_path):
    server.answers.append(answer)
    url = f"http://{server.host}/{name}?token=hidden"
    with pytest.raises(DetlabError, match=message) as raised:
        local_file(url)
    assert "hidden" not in "".join(format_exception(raised.value))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert local_file(url).read_bytes() == content_for(f"/{name}?token=hidden")


def test_plain_http_is_for_loopback_only(server, monkeypatch):
    server.answers.append((302, {"Location": "/moved.pt", "Content-Type": "text/html"}, 0))
    assert local_file(f"http://{server.host}/a.pt").read_bytes() == content_for("/moved.pt")

    monkeypatch.setattr("detlab.utils.remote_files.LOOPBACK", re.compile(r"127\.0\.0\.1"))
    elsewhere = f"http://localhost:{server.server_port}/c.pt"  # the same server, which now counts as another host
    server.answers.append((302, {"Location": elsewhere}, 0))
    for url in (elsewhere, f"http://{server.host}/b.pt"):
        with pytest.raises(DetlabError, match="plain http"):
            local_file(url)
    assert [path for path, _ in server.seen] == ["/a.pt", "/moved.pt", "/b.pt"]


def test_an_address_must_name_a_weights_file(server):
    with pytest.raises(DetlabError, match=r"ends in \.safetensors"):
        local_file(f"http://{server.host}/download?name=best.pt")
    assert not server.seen
