import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import replacing
from reprise.artifacts.files.digests import FileDigests
from reprise.artifacts.files.documents import DamagedError, Document, read_table
from reprise.artifacts.files.model_files import declared_stop_ids
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.manifests import MANIFEST, Manifest, discard_damage, output_digests, verified_manifest


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "file") as draft:
        draft.write_text("half")
        raise OSError("the disk is full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_newer_format_is_refused_not_misread(tmp_path):
    (tmp_path / "new.json").write_text('{"format": 2}')
    pq.write_table(pa.table({"a": [1]}, metadata={"reprise.format": "2"}), tmp_path / "new.parquet")
    for read, name in [(Document.read, "new.json"), (read_table, "new.parquet")]:
        with pytest.raises(InputError, match="Upgrade Reprise"):
            read(tmp_path / name)


def test_a_half_written_event_waits_for_its_end(tmp_path):
    writer, reader = EventLog(tmp_path / "events"), EventLog(tmp_path / "events")
    writer.progress("one")
    line = (tmp_path / "events").read_bytes().replace(b"one", b"two")
    with (tmp_path / "events").open("ab", buffering=0) as file:
        file.write(line[:20])
        assert [event.message for event in reader.read_new()] == ["one"]
        file.write(line[20:])
    assert [event.message for event in reader.read_new()] == ["two"]


def test_the_latest_events_of_a_long_log_are_whole_and_end_with_the_last(tmp_path):
    log = EventLog(tmp_path / "events")
    assert log.read_latest() == []
    for step in range(100):
        log.alarm("long", step, "x" * 10_000)
    steps = [event.step for event in log.read_latest()]
    assert 0 < steps[0] < 99 and steps == list(range(steps[0], 100))


def test_stop_ids_come_from_both_configs(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert declared_stop_ids(tmp_path) == {0, 7, 9}


class TestManifests:
    @pytest.fixture(params=[10, 20 << 20], ids=["small", "large"])
    def finished(self, request, tmp_path):
        folder, digests = tmp_path / "stage", FileDigests(tmp_path / "cache")
        (folder / "logs").mkdir(parents=True)
        (folder / "logs/job.log").write_text("a log")
        (folder / "output").write_bytes(bytes(request.param))
        assert verified_manifest(folder, digests) is None
        files = output_digests(folder, digests)
        manifest = Manifest(
            stage="s", fingerprint="f", reads={}, output={}, files=files, metrics={}, code="", finished=0
        )
        manifest.write(folder / MANIFEST)
        return folder, digests

    def test_logs_are_no_part_of_the_result(self, finished):
        (finished[0] / "logs/job.log").unlink()
        assert list(verified_manifest(*finished).files) == ["output"]

    def test_a_change_is_noticed_even_with_the_same_size_and_time(self, finished):
        file = finished[0] / "output"
        before = file.stat()
        with file.open("r+b") as opened:
            opened.write(b"x")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(DamagedError, match="output is missing or was altered"):
            verified_manifest(*finished)

    def test_damage_costs_only_the_damaged_files(self, finished):
        folder, digests = finished
        (folder / "other").write_text("spoilt")
        manifest = Manifest.read(folder / MANIFEST)
        manifest.files |= {"other": "what it was", "gone": "what it was"}
        manifest.write(folder / MANIFEST)
        discard_damage(folder, digests)
        assert sorted(path.name for path in folder.iterdir()) == ["logs", "output"]
