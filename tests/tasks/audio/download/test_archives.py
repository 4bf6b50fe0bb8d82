"""Fetching from a server on loopback that each test starts."""

import hashlib
import io
import random
import re
import shutil
import threading
import time
import zipfile
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from helpers import run_command

from sharpscape import InputError, __version__
from sharpscape.tasks.audio.download.archives import fetch_dataset
from sharpscape.tasks.audio.download.catalog import DOWNLOAD_SPECS
from sharpscape.tasks.audio.download.transfer import MAX_ATTEMPTS, download_file

CONTENTS = {name: random.Random(name).randbytes(700_000) for name in "ab"}
DROPPED_AFTER_BYTES = 100_000


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for name, contents in files.items():
            zip_file.writestr(name, contents)
    return buffer.getvalue()


class ArchiveHandler(BaseHTTPRequestHandler):
    """Each request consumes one of `server.faults`: a name, or a status and its Retry-After."""

    def do_GET(self):
        server = self.server
        offset = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        server.requests.append((self.path[1:], offset))
        server.user_agent = self.headers["User-Agent"]
        fault = server.faults.pop(0) if server.faults else None
        archive = server.archives.get(self.path[1:])
        if archive is None:
            self.send_error(404)
        elif isinstance(fault, tuple):
            self.send_body(fault[0], {"Retry-After": fault[1]}, b"busy")
        elif offset >= len(archive) and server.supports_range:
            self.send_error(416)
        else:
            self.send_archive(archive[::-1] if fault == "corrupt" else archive, offset, fault)

    def send_archive(self, archive, offset, fault):
        start = offset if self.server.supports_range else 0
        start += {"early_range": -10, "late_range": 10}.get(fault, 0)
        body = archive[start:][: DROPPED_AFTER_BYTES if fault == "short_range" else None]
        headers = {"Content-Length": None if fault == "unsized" else len(body)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(archive)}"
        self.send_body(
            206 if start else 200, headers, body[: DROPPED_AFTER_BYTES if fault == "drop" else None]
        )

    def send_body(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def sleep_durations(monkeypatch):
    """The arguments of a mocked `time.sleep`."""
    durations = []
    monkeypatch.setattr(
        "sharpscape.tasks.audio.download.transfer.time", SimpleNamespace(sleep=durations.append)
    )
    return durations


@pytest.fixture
def server(monkeypatch, sleep_durations):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.archives = {f"{name}.zip": make_zip({f"top/{name}.wav": CONTENTS[name]}) for name in CONTENTS}
        server.supports_range = True
        server.faults = []
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def make_spec(server, required_bytes=99):
    checksums = {name: f"md5:{hashlib.md5(body).hexdigest()}" for name, body in server.archives.items()}
    return replace(
        DOWNLOAD_SPECS["tau2020"], base_url=server.url, archives=checksums, required_bytes=required_bytes
    )


def fetch_and_compare(server, directory):
    assert fetch_dataset(make_spec(server), directory) == 2
    assert {name: (directory / f"{name}.wav").read_bytes() for name in CONTENTS} == CONTENTS
    assert not list((directory / ".downloads").iterdir())


def get_offsets(server, name="a.zip"):
    return [offset for requested_name, offset in server.requests if requested_name == name]


def test_fetch_command_downloads_with_project_user_agent(server, tmp_path, monkeypatch):
    monkeypatch.setitem(DOWNLOAD_SPECS, "tau2020", make_spec(server))
    result = run_command("data", "fetch", "tau2020", "--out", tmp_path)
    assert result == {"folder": str(tmp_path), "files": 2, "licence": DOWNLOAD_SPECS["tau2020"].license}
    assert server.user_agent.startswith(f"sharpscape/{__version__} ")
    fetch_and_compare(server, tmp_path)


def test_fetch_dataset_logs_license(server, tmp_path, caplog):
    fetch_and_compare(server, tmp_path)
    assert "non-commercial" in caplog.text


def test_fetch_dataset_downloads_only_missing_archives(server, tmp_path):
    fetch_and_compare(server, tmp_path)
    (tmp_path / "b.wav").unlink()
    fetch_and_compare(server, tmp_path)
    assert server.requests == [("a.zip", 0), ("b.zip", 0), ("b.zip", 0)]


def test_fetch_dataset_honors_retry_after(server, sleep_durations, tmp_path):
    server.faults = [
        (429, "37"),
        (503, formatdate(time.time() + 300, usegmt=True)),
        (503, "soon"),
        None,
        (502, None),
    ]
    fetch_and_compare(server, tmp_path)
    assert sleep_durations == [37, pytest.approx(300, abs=30), 8, 2]


def test_fetch_dataset_stops_when_retry_after_exceeds_limit(server, sleep_durations, tmp_path):
    server.faults = [(429, "3600")]
    with pytest.raises(InputError, match="HTTP 429 .*Retry-After: 3600, which is over the limit of 900 s"):
        fetch_dataset(make_spec(server), tmp_path)
    assert (len(server.requests), sleep_durations) == (1, [])


@pytest.mark.parametrize("fault", ["drop", "short_range"])
def test_fetch_dataset_resumes_while_download_advances(server, tmp_path, fault):
    server.faults = ["drop"] + [fault] * MAX_ATTEMPTS
    fetch_and_compare(server, tmp_path)
    offsets = get_offsets(server)
    assert offsets == sorted(set(offsets))
    assert len(offsets) == MAX_ATTEMPTS + 2


@pytest.mark.parametrize("supports_range", [True, False])
def test_fetch_dataset_resumes_interrupted_command(server, tmp_path, supports_range):
    def raise_interrupt(done, total, note):
        raise KeyboardInterrupt

    server.supports_range = supports_range
    with pytest.raises(KeyboardInterrupt):
        download_file(f"{server.url}/a.zip", tmp_path / ".downloads/a.zip", raise_interrupt)
    fetch_and_compare(server, tmp_path)
    assert [offset > 0 for offset in get_offsets(server)] == [False, True]


@pytest.mark.parametrize(("fault", "request_count"), [("early_range", 2), ("late_range", 3), ("unsized", 2)])
def test_fetch_dataset_follows_content_range(server, tmp_path, fault, request_count):
    server.faults = ["drop", fault]
    fetch_and_compare(server, tmp_path)
    assert len(get_offsets(server)) == request_count


@pytest.mark.parametrize(
    ("transform_archive", "request_count"),
    [(lambda archive: archive, 1), (lambda archive: archive * 2, 2), (lambda archive: b"another version", 2)],
)
def test_fetch_dataset_verifies_partial_file(server, tmp_path, transform_archive, request_count):
    (tmp_path / ".downloads").mkdir()
    (tmp_path / ".downloads/a.zip.part").write_bytes(transform_archive(server.archives["a.zip"]))
    fetch_and_compare(server, tmp_path)
    assert len(get_offsets(server)) == request_count


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([(503, None)] * MAX_ATTEMPTS, "cannot fetch .*b.zip in 4 attempts"),
        (["drop"] * (MAX_ATTEMPTS + 1), "cannot fetch .*b.zip in 4 attempts"),
        ([(403, None)], "HTTP 403 Forbidden.*--mirror"),
        (["corrupt"] * 2, "b.zip cannot be used .*md5 checksum"),
    ],
)
def test_fetch_dataset_keeps_finished_archives_after_permanent_fault(server, tmp_path, faults, message):
    server.supports_range = False
    server.faults = [None, *faults]
    with pytest.raises(InputError, match=message):
        fetch_dataset(make_spec(server), tmp_path)
    fetch_and_compare(server, tmp_path)
    assert get_offsets(server) == [0]


@pytest.mark.parametrize(
    "name", ["top/../escaped.wav", "top/..\\escaped.wav", "top/C:/escaped.wav", "top/{}/escaped.wav"]
)
def test_fetch_dataset_unpacks_nothing_outside_directory(server, tmp_path, name):
    server.archives = {"a.zip": make_zip({"top/fine.wav": "x", name.format(tmp_path): "x"})}
    with pytest.raises(InputError, match="outside the directory"):
        fetch_dataset(make_spec(server), tmp_path / "data")
    assert not list(tmp_path.rglob("*.wav"))


def test_fetch_dataset_checks_space_and_directory_before_download(server, tmp_path):
    with pytest.raises(InputError, match="GB free"):
        fetch_dataset(make_spec(server, 2 * shutil.disk_usage(tmp_path).total), tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").touch()
    with pytest.raises(InputError, match="contains other files"):
        fetch_dataset(make_spec(server), tmp_path / "other")
    assert not server.requests


@pytest.mark.parametrize(("name", "prefix"), [("fsdd", "top/recordings/"), ("esc10", "top/")])
def test_fetch_dataset_verifies_real_recordings(server, tmp_path, real_data, name, prefix):
    root = real_data(name)
    spec = DOWNLOAD_SPECS[name]
    (archive_name,) = spec.archives
    files = {
        prefix + path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.[wo][ag][vg]")
    }
    server.archives = {archive_name: make_zip(dict(list(files.items())[1:]))}
    with pytest.raises(InputError, match="checksum"):
        fetch_dataset(spec, tmp_path, server.url)
    server.archives = {archive_name: make_zip(files)}
    assert fetch_dataset(spec, tmp_path, server.url) == len(files)


def test_download_specs_have_published_tau_checksums(real_data):
    lines = (real_data("tau2020") / "zenodo_3819968.md5").read_text().splitlines()
    assert DOWNLOAD_SPECS["tau2020"].archives == {name: f"md5:{md5}" for md5, name in map(str.split, lines)}
