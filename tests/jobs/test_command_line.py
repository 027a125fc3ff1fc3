import json
import subprocess
import sys
from pathlib import Path

import pytest

from jobs import generate
from jobs.cli import COMMANDS
from tests.references import write_jsonl


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_the_same_both_ways_and_imports_neither_torch_nor_ray(command):
    module = [sys.executable, "-X", "importtime", "-m", f"jobs.{command}", "--help"]
    script = [Path(sys.executable).with_name("codemill"), command, "--help"]
    first, second = (subprocess.run(c, capture_output=True, text=True) for c in (module, script))
    assert first.stdout == second.stdout and f"usage: codemill {command}" in first.stdout
    imported = {line.rpartition("|")[2].strip() for line in first.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "transformers", "ray"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "inputs = ['{shard}']\nseq-len = 5\nsliding_stride = 2\nmask-overlap = true"),
        ("a.yaml", "inputs: {shard}\nseq_len: 5\nsliding-stride: 2\nmask_overlap: true"),
    ],
)
def test_flags_come_from_a_config_file_and_the_command_line_wins(
    codemill, tmp_path, tokenizer_dir, name, text
):
    shard = write_jsonl(tmp_path / "a.jsonl", [{"code": "x = 1"}])
    (tmp_path / name).write_text(text.format(shard=shard))
    flags = ["--config", tmp_path / name, "--tokenizer", tokenizer_dir, "--seq-len", 9]
    status, out, _ = codemill("prepare", *flags, "--output", tmp_path / "set")
    assert status == 0 and "repeat factor" in out
    settings = json.loads((tmp_path / "set_manifest.json").read_text())["settings"]
    assert [settings[k] for k in ("seq_len", "sliding_stride", "mask_overlap")] == [9, 2, True]


def test_yaml_values_mean_what_they_would_as_flags(tmp_path):
    (tmp_path / "a.yaml").write_text("replicas: 1:4\nban: [no, 007]\njson: false\nseed:")
    values = generate.make_flags().parse(["--config", str(tmp_path / "a.yaml")])
    assert values == {"replicas": "1:4", "ban_words": ["no", "007"], "json": False}


def test_a_misspelled_config_key_is_named(codemill, tmp_path):
    (tmp_path / "a.yaml").write_text("seq_length: 5")
    status, _, message = codemill("prepare", "--config", tmp_path / "a.yaml")
    assert status == 2 and "`seq_length` is not a flag" in message and "`seq_len`?" in message


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("prepare a --tokenizer t", "--output is required"),
        ("prepare a --tokenizer t --output o --seq-len x", "--seq-len should be a valid integer"),
        ("prepare a --tokenizer t --output o --seq-len 99", "would lose tokens or targets"),
        ("serve --port 99999", "--port should be less than"),
        ("serve --colour", "unrecognized arguments"),
        ("mill", "invalid choice"),
    ],
)
def test_bad_flags_exit_with_2(codemill, argv, message):
    status, out, messages = codemill(*argv.split())
    assert (status, out) == (2, "") and message in messages
