"""Folders, globs, data sets, and what makes two sources the same."""

import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from sgpo_core.config.data import DataSettings, Source
from sgpo_core.errors import DownloadError, InputError
from sgpo_core.problems import fingerprint, source_name

CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: x/one.csv}
  - {split: test, path: x/two.csv}
- config_name: hard
  data_files: x/three.csv
---
"""
REPO = {"README.md": CARD} | {f"x/{name}.csv": f"problem,answer\n{name},025\n" for name in ("one", "two", "three")}


def rows(*problems):
    return [{"problem": problem, "answer": 1} for problem in problems]


def test_shards_are_read_in_natural_order(save, load, tmp_path):
    save(rows("c", "a"), "set/part-10.jsonl")
    save("Question,Answer\na,1\nb,1\n", "set/part-2.csv")
    for litter in ("README.md", "._part-2.csv", "~$open.xlsx", ".cache/x.json"):
        save("litter", f"set/{litter}")
    expected = [("a", "part-2.csv", 2), ("b", "part-2.csv", 3), ("c", "part-10.jsonl", 1)]
    for path in (tmp_path / "set", tmp_path / "set/part-*"):
        assert load(path).problems.select("problem", "file", "row").rows() == expected


def test_a_folder_s_splits_are_never_mixed(save, pairs, tmp_path):
    save(rows("a"), "data/train-00000-of-00001.jsonl")
    save(rows("b"), "data/test-00000-of-00001.jsonl")
    data = DataSettings(train=tmp_path, eval=str(tmp_path))
    assert (pairs(data.train_sources()[0]), pairs(data.eval_sources()[0])) == ([("a", "1")], [("b", "1")])
    assert pairs(tmp_path, split="test") == [("b", "1")]
    with pytest.raises(InputError, match=r"no split 'dev'.*test, train"):
        pairs(tmp_path, split="dev")
    with pytest.raises(InputError, match="has no splits"):
        pairs(tmp_path / "data/test-00000-of-00001.jsonl", split="train")


@pytest.fixture
def caches(tmp_path, monkeypatch):
    import datasets
    from huggingface_hub import constants

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache/datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache/assets"))


def test_a_data_set_s_folder(caches, save, pairs, tmp_path):
    import datasets

    for name, content in REPO.items():
        save(content, f"repo/{name}")
    assert pairs(tmp_path / "repo", config="easy", split="test") == [("two", "025")]
    assert pairs(tmp_path / "repo", config="hard") == [("three", "025")]
    for config in (None, "medium"):
        with pytest.raises(InputError, match=r"easy.*hard"):
            pairs(tmp_path / "repo", config=config)
    splits = {"train": datasets.Dataset.from_list(rows("a")), "test": datasets.Dataset.from_list(rows("b"))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert pairs(tmp_path / "saved", split="test") == [("b", "1")]


class Hub(BaseHTTPRequestHandler):
    """Just enough of the hub's API to serve `REPO` as owner/sums."""

    def do_GET(self):
        path, commit = unquote(urlsplit(self.path).path), self.server.commit
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = path.partition(f"/resolve/{commit}/")[2]
        entries = [{"type": "file", "path": each, "size": len(text), "oid": "0"} for each, text in REPO.items()]
        status, body, code = 200, "", ""
        if "owner/sums" not in path:
            status, code = 404, "RepoNotFound"
        elif name in REPO:
            body = REPO[name]
        elif name:
            status, code = 404, "EntryNotFound"
        elif "/tree/" in path or "/paths-info/" in path:
            folder = {"type": "directory", "path": "x", "oid": "0"}
            body = json.dumps(entries[1:] if path.endswith("/x") else [folder, *entries])
        else:
            body = json.dumps({"id": "owner/sums", "sha": commit, "siblings": [{"rfilename": each} for each in REPO]})
        self.send_response(status)
        etag = hashlib.sha1(body.encode()).hexdigest()
        for header in {
            "Content-Length": len(body),
            "ETag": etag,
            "X-Repo-Commit": commit,
            "X-Error-Code": code,
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(caches, monkeypatch):
    import datasets
    from huggingface_hub import constants

    def only_this_server(host, port, *args, lookup=socket.getaddrinfo, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"a request was about to leave for {host}")
        return lookup(host, port, *args, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit = "a" * 40
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_data_set_counts_by_revision_and_works_offline(hub, pairs):
    source = DataSettings(train="owner/sums", config="easy").train_sources()[0]
    what = {"revision": "a" * 40, "shards": ["x/one.csv"]}
    assert fingerprint(source, 0) == {"content": what, "options": {"config": "easy"}}
    hub.commit = "b" * 40
    online = fingerprint(source, 0)
    assert (online["content"]["revision"], pairs(source)) == ("b" * 40, [("one", "025")])
    with pytest.raises(InputError, match="owner/other is neither"):
        fingerprint(Source(path="owner/other"), 0)

    hub.shutdown()
    hub.server_close()
    assert (fingerprint(source, 0), pairs(source)) == (online, [("one", "025")])
    with pytest.raises(DownloadError, match="owner/sums"):
        fingerprint(Source(path="owner/sums", config="hard"), 0)


def test_a_fingerprint_follows_content_and_options_but_not_names(save):
    original = fingerprint(Source(path=save(rows("a"))), 0)
    assert fingerprint(Source(path=save(rows("a"), "moved/renamed.json"), name="mine"), 1) == original
    assert fingerprint(Source(path=save(rows("a")), strip=True), 0) != original
    assert fingerprint(Source(path=save(rows("b"))), 0) != original
    built_in = [("builtin:arithmetic", 0), ("builtin:arithmetic", 1), ("builtin:arithmetic-test", 0)]
    assert len({json.dumps(fingerprint(Source(path=path), seed)) for path, seed in built_in}) == 3


def test_renaming_shards_changes_no_fingerprint(save, tmp_path):
    first = save(rows("a"), "set/a.jsonl")
    save(rows("b"), "set/b.jsonl")
    original = fingerprint(Source(path=tmp_path / "set"), 0)
    first.rename(first.with_name("z.jsonl"))
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    assert fingerprint(Source(path=moved), 0) == fingerprint(Source(path=moved / "*"), 0) == original


def test_a_file_is_hashed_once_until_it_changes(save, monkeypatch):
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(given) or file_digest(*given))
    source = Source(path=(file := save(rows("a"))))
    original, stat = fingerprint(source, 0), file.stat()
    assert (fingerprint(source, 0), len(hashed)) == (original, 1)
    # As `cp -p` leaves it: the same size and the same time of modification.
    os.utime(save(rows("b")), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprint(source, 0) != original


def test_missing_files_are_named(save, tmp_path, monkeypatch):
    save(rows("a"), "data/train.jsonl")
    monkeypatch.chdir(tmp_path)
    for path, message in [
        ("data/trian.jsonl", "Did you mean data/train.jsonl"),
        ("data/absent", "no file or folder data/absent"),
        ("data/*.csv", "No problem file matches"),
    ]:
        with pytest.raises(InputError, match=message):
            fingerprint(Source(path=path), 0)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("sets/math.v2.jsonl.gz", "math.v2"),
        ("MathArena/aime_2025@main", "aime_2025"),
        ("sets/gsm/part-*.parquet", "gsm"),
        ("builtin:arithmetic-test", "arithmetic-test"),
    ],
)
def test_names(path, name):
    assert (source_name(Source(path=path)), source_name(Source(path=path, name="mine"))) == (name, "mine")
