"""Folders, globs, and data sets on a hub that speaks the real one's API."""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants

from reprise.artifacts.data.readers.locating import locate_files
from reprise.artifacts.data.sets.snapshots import is_intact, take_snapshot
from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.recipe.sections.data import Source, TrainSource
from reprise.artifacts.store.workspace import Workspace
from tests.artifacts.data.sets import dataset, pairs
from tests.engines.images.fixtures import serving
from tests.hub import Replying

SHARD = "00000-of-00001.jsonl"
CONFIGS = [
    {"config_name": name, "data_files": [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "test")]}
    for name in ("main", "socratic")
]
GSM8K = [f"{name}/{split}-{SHARD}" for name in ("main", "socratic") for split in ("train", "test")]


def content(name):
    return json.dumps({"question": name, "answer": 1}).encode()


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content(name))
    return folder


def files_read(path, **options):
    return [question for question, _ in pairs(path, **options)]


class Hub(Replying):
    """It has one data set, team/sums."""

    files, configs, status, downloads = [], None, 200, []

    def do_GET(self):
        path, commit = unquote(urlsplit(self.path).path), hashlib.sha1(repr(self.files).encode()).hexdigest()
        name = path.removeprefix(f"/datasets/team/sums/resolve/{commit}/")
        if path in ("/api/datasets/team/sums", "/api/datasets/team/sums/revision/v1"):
            siblings = [{"rfilename": each} for each in (".gitattributes", "README.md", *self.files)]
            card = {"cardData": {"license": "mit", "configs": self.configs}} if self.configs else {}
            self.reply(
                self.status, json.dumps({"id": "team/sums", "sha": commit, "siblings": siblings} | card).encode()
            )
        elif name in self.files:
            self.downloads.extend([name] * (self.command == "GET"))
            self.reply(200, content(name), {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content(name)).hexdigest()})
        else:
            self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    own = type("OwnHub", (Hub,), {"downloads": [], "files": GSM8K, "configs": CONFIGS})
    with serving(own) as address:
        monkeypatch.setenv("HF_TOKEN", "of-the-test")
        # The library has read HF_ENDPOINT and HF_HOME already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, f"http://{address}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{address}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        yield own


LAYOUTS = [
    (GSM8K, CONFIGS, {"config": "socratic"}, [f"socratic/train-{SHARD}"]),
    (GSM8K, CONFIGS, {"config": "main", "kind": Source}, [f"main/test-{SHARD}"]),
    (GSM8K, [CONFIGS[0], CONFIGS[1] | {"default": True}], {"split": "test"}, [f"socratic/test-{SHARD}"]),
    (GSM8K, [{"config_name": "one", "data_dir": "main"}], {}, [f"main/train-{SHARD}"]),
    (["a.jsonl", "b.jsonl", "c/a.jsonl"], [{"config_name": "x", "data_files": "*.jsonl"}], {}, ["a.jsonl", "b.jsonl"]),
    ([f"data/{split}-{SHARD}" for split in ("train", "train_rl")], None, {}, [f"data/train-{SHARD}"]),
    (["test.jsonl", "dataset_infos.json"], None, {}, ["test.jsonl"]),
    (["train/2.jsonl", "train/1.jsonl", "val/1.jsonl"], None, {}, ["train/1.jsonl", "train/2.jsonl"]),
    (["my_train.jsonl", "dev.jsonl", "latest.jsonl"], None, {"kind": Source}, ["dev.jsonl"]),
    (["b.jsonl", "deep/contest.jsonl", ".old/a.jsonl", "notes.txt"], None, {}, ["b.jsonl", "deep/contest.jsonl"]),
]


@pytest.mark.parametrize(("files", "configs", "options", "expected"), LAYOUTS)
def test_the_hub_and_a_clone_give_the_files_of_one_split(hub, tmp_path, files, configs, options, expected):
    hub.files, hub.configs = files, configs
    clone = fill(tmp_path / "clone", *files)
    (clone / "README.md").write_text(f"---\n{yaml.dump({'configs': configs})}---\n# Sums")
    assert files_read("hf:team/sums", **options) == files_read(clone, **options) == expected
    assert sorted(hub.downloads) == expected


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("hf:team/sums", {}, "several configurations. Set `config` to one of: main, socratic"),
        ("hf:team/sums", {"config": "main", "split": "dev"}, "no split `dev`. Set `split` to one of: train, test"),
        ("hf:team/sums", {"config": "main", "revision": "v2"}, "Check the name, `revision`"),
        ("hf:team/other", {}, "(HTTP 401)"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, path, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        dataset(path, **options)


def test_a_busy_hub_is_worth_another_try_and_a_download_serves_offline(hub, monkeypatch):
    first = files_read("hf:team/sums", config="main", revision="v1")
    hub.status = 503
    with pytest.raises(TransientError):
        dataset("hf:team/sums", config="main")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_read("hf:team/sums", config="main", revision="v1") == hub.downloads == first
    with pytest.raises(InputError):
        dataset("hf:team/sums", config="socratic", revision="v1")


def test_a_folder_says_what_it_leaves_out_and_a_glob_leaves_out_nothing(tmp_path):
    folder = fill(tmp_path / "set [1]", "train.jsonl", "test.jsonl", "more/a.jsonl")
    (note,) = dataset(folder).notes
    assert "not more/a.jsonl, test.jsonl" in note
    assert files_read(folder / "t*") == ["test.jsonl", "train.jsonl"]
    assert files_read(folder / "**/*.jsonl", first=2) == ["more/a.jsonl", "test.jsonl"]
    with pytest.raises(InputError, match="has no data file"):
        dataset(folder / "*.csv")


def test_a_snapshot_reads_as_its_source_did(hub, tmp_path):
    folder, workspace = fill(tmp_path / "sums", "train-1.jsonl", "train/b.jsonl", "test.jsonl"), Workspace(tmp_path)
    spark = fill(tmp_path / "parts.json", "part-0.json", "_SUCCESS")
    sources = [TrainSource(path=str(each)) for each in (folder, folder / "t*", folder / "test.jsonl", spark)]
    for source in [*sources, TrainSource(path="hf:team/sums", config="main", split="test", revision="v1")]:
        snapshot, _ = take_snapshot(source, workspace)
        keys = source.model_dump() | source.redirected_to(snapshot)
        assert files_read(**keys) == files_read(**source.model_dump())
        assert TrainSource(**keys).title == source.title
        (copy, *_) = locate_files(TrainSource(**keys)).files
        copy.write_text("altered")
        assert copy.is_relative_to(workspace.snapshots) and not is_intact(snapshot, workspace)
        assert take_snapshot(source, workspace)[0] == snapshot and is_intact(snapshot, workspace)
