import errno
import json
import os

import pytest

from pipeline.corpus import job as prepare_job
from pipeline.corpus.workspace import Workspace
from pipeline.storage import exclusive
from tests.corpus.interrupting import interrupt_after
from tests.references import stored_bytes, write_jsonl


@pytest.fixture
def job(prepare, sources, small_units):
    small_units(20_000)
    shard = write_jsonl(prepare.shard, [{"code": code} for code in sources])
    return [shard, "--format", "none", "--seq-len", 300]


def test_an_interrupted_run_resumes_and_leaves_no_parts(prepare, job, monkeypatch, tmp_path):
    prepare(*job, "--output", tmp_path / "whole")
    interrupt_after(monkeypatch, prepare, job, 3)
    assert [path.name for path in prepare.prefix.parent.iterdir()] == ["set_work"]
    assert prepare(*job)["resumed_units"] == 3
    assert stored_bytes(prepare.prefix) == stored_bytes(tmp_path / "whole")
    assert not (prepare.prefix.parent / "set_work").exists()


def test_parts_of_other_settings_or_an_edited_input_are_not_reused(prepare, job, monkeypatch):
    interrupt_after(monkeypatch, prepare, job, 3)
    assert prepare(*job, "--language", "python")["resumed_units"] == 0
    interrupt_after(monkeypatch, prepare, [*job, "--overwrite"], 3)
    prepare.shard.write_text(prepare.shard.read_text().replace("def", "fed"))
    assert prepare(*job, "--overwrite")["resumed_units"] == 0
    assert f"{prepare.shard} changed since" in prepare.messages


def test_a_different_dataset_is_replaced_only_on_request(prepare, job):
    rows = prepare(*job)["rows"]
    before = stored_bytes(prepare.prefix)
    assert prepare(*job)["rows"] == rows and "already holds" in prepare.messages
    message = prepare.fails(*job, "--layout", "documents")
    assert "its --layout is padded" in message and "--overwrite" in message
    assert stored_bytes(prepare.prefix) == before
    prepare(*job, "--layout", "documents", "--overwrite")
    assert set(stored_bytes(prepare.prefix)) == {"_code_document.bin", "_code_document.idx"}


def test_files_of_another_tool_are_not_replaced(prepare, job):
    theirs = write_jsonl(prepare.prefix.with_name("set_labels.bin"), [1])
    assert f"{theirs} exists, with no manifest" in prepare.fails(*job)
    assert theirs.read_text() == "1\n"


def test_a_folder_with_the_name_of_the_work_folder_is_not_deleted(prepare, job):
    theirs = write_jsonl(prepare.prefix.with_name("set_work") / "notes.jsonl", [1])
    assert "it holds notes.jsonl" in prepare.fails(*job, "--overwrite")
    assert theirs.exists()


def test_a_full_disk_is_named_and_the_earlier_dataset_stays_whole(
    prepare, job, monkeypatch, codemill
):
    rows = prepare(*job)["rows"]

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    assert ".idx: No space left" in prepare.fails(*job, "--overwrite", "--seq-len", 400)
    status, out, _ = codemill("inspect", prepare.prefix, "--verify", "--json")
    assert (status, json.loads(out)["rows"]) == (0, rows)


def test_two_runs_cannot_share_a_prefix(prepare, job):
    with exclusive(prepare.prefix.with_name("set_work") / "lock", "it"):
        assert "another run is writing" in prepare.fails(*job)


def test_a_dataset_in_the_folder_of_its_inputs_is_not_read_as_input(prepare, job):
    flags = [
        prepare.shard.parent,
        *job[1:],
        "--output",
        prepare.shard.parent / "set",
        "--overwrite",
    ]
    assert prepare(*flags)["read"] == prepare(*flags)["read"]


def test_an_input_that_is_edited_during_the_run_is_named(prepare, job, monkeypatch):
    def edit_after(*arguments, tokenize=prepare_job._tokenize):
        tokenize(*arguments)
        prepare.shard.write_text("{}")

    monkeypatch.setattr(prepare_job, "_tokenize", edit_after)
    assert f"{prepare.shard} changed while it was being read" in prepare.fails(*job)


def test_the_parts_of_a_run_that_died_after_publishing_are_cleared(prepare, job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "clear", lambda self: None)
        prepare(*job)
    assert (work := prepare.prefix.with_name("set_work")).exists()
    assert prepare(*job)["units"] == 0 and not work.exists()
