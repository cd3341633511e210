"""Each file is read once, whatever links lead to it."""

import os

import pytest

from reprise.artifacts.data.sets.snapshots import take_snapshot
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.layers import anchor_data
from reprise.artifacts.recipe.sections.data import Source, TrainSource
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.init.held_out import training_file
from tests.artifacts.data.test_locating import files_read, fill

MONTHS = ["2026-01/a.jsonl", "2026-02/a.jsonl"]
LINKS = {
    "folder": {"latest": "2026-01", "0-first": "2026-02"},
    "file": {"0.jsonl": "2026-02/a.jsonl"},
    "itself": {"here": ".", "again": "."},
    "above": {"2026-01/up": "..", "out": ".."},
    "each other": {"2026-01/next": "../2026-02", "2026-02/last": "../2026-01"},
    "nowhere": {"loop": "loop"},
}


@pytest.mark.parametrize("links", LINKS)
@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "*/*.jsonl", "**"])
def test_links_change_neither_the_rows_nor_the_snapshot(tmp_path, links, pattern):
    folder, workspace = fill(tmp_path / "data", *MONTHS), Workspace(fill(tmp_path, "beside.jsonl"))
    source = TrainSource(path=str(folder / pattern))
    before = take_snapshot(source, workspace)
    for name, target in LINKS[links].items():
        (folder / name).symlink_to(target)
    os.link(folder / MONTHS[0], folder / "2026-01/hard.jsonl")
    assert files_read(source.path) == MONTHS and take_snapshot(source, workspace) == before


def test_a_link_names_a_split_and_leads_out_of_the_folder(tmp_path):
    folder = fill(tmp_path / "data", MONTHS[0])
    (folder / "train").symlink_to("2026-01")
    (folder / "test").symlink_to(fill(tmp_path / "elsewhere", "b.jsonl"))
    assert (files_read(folder), files_read(folder, kind=Source)) == ([MONTHS[0]], ["b.jsonl"])


def test_init_takes_a_file_and_its_link_for_one(tmp_path):
    (fill(tmp_path, "week-1.jsonl") / "latest.jsonl").symlink_to("week-1.jsonl")
    assert training_file(tmp_path) == "week-1.jsonl"


def test_a_name_that_is_not_utf8_is_shown_plainly(tmp_path):
    name = os.fsdecode("数据.jsonl".encode("gbk"))
    (tmp_path / name).write_text("{}")
    for attempt in (lambda: files_read(tmp_path), lambda: anchor_data(name, tmp_path), lambda: training_file(tmp_path)):
        with pytest.raises(InputError, match=r"\\xca\\xfd\\xbe\\xdd.jsonl is not UTF-8. Rename it"):
            attempt()
