import json
from pathlib import Path

import pytest

from tests.references import write_jsonl


@pytest.fixture
def prefix(codemill, tmp_path, tokenizer_dir):
    shard = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "# 加\x1b[2J\n", "code": "x=1"}])
    flags = ["--tokenizer", tokenizer_dir, "--mode", "prompt", "--output", tmp_path / "set"]
    assert codemill("prepare", shard, *flags)[0] == 0
    return tmp_path / "set"


def test_a_row_is_shown_with_its_loss_mask(codemill, prefix):
    spans = json.loads(codemill("inspect", prefix, "--row", 0, "--json")[1])["row"]["spans"]
    assert [(span["kind"], span["text"]) for span in spans] == [
        ("context", "# 加\x1b[2J\n"),
        ("loss", "x = 1\n<|endoftext|>"),
        ("padding", ""),
    ]
    assert sum(span["tokens"] for span in spans) == 2049
    text = codemill("inspect", prefix, "--row", 0)[1]
    assert "no loss" in text and "\\x1b[2J" in text and "\x1b" not in text


@pytest.mark.parametrize("name", ["labels.bin", "input_ids.idx", "tokenizer/tokenizer.json"])
def test_verify_names_a_file_with_one_changed_bit(codemill, prefix, name):
    assert "every checksum and index is right" in codemill("inspect", prefix, "--verify")[1]
    assert "every checksum" in codemill("inspect", prefix, "--verify", "--row", 0)[1]
    path = Path(f"{prefix}_{name}")
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)
    status, _, message = codemill("inspect", prefix, "--verify")
    assert status == 1 and f"{path} has checksum" in message


def test_what_cannot_be_shown_gets_a_clear_error(codemill, prefix):
    assert "has rows 0 to 0, not 1" in codemill("inspect", prefix, "--row", 1)[2]
    assert "no dataset here" in codemill("inspect", f"{prefix}x")[2]
    assert f"such as {prefix}" in codemill("inspect", prefix.parent)[2]
    Path(f"{prefix}_labels.bin").write_bytes(b"")
    assert "labels.bin has 0 bytes" in codemill("inspect", prefix)[2]
    Path(f"{prefix}_manifest.json").write_text('{"format_version": 2}')
    assert "format version 2 is newer" in codemill("inspect", prefix)[2]
