import csv
import gzip
import json
import pickle
import random
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.corpus import estimating
from tests.references import write_jsonl


def save(folder, kind, texts):
    records = [{"code": text, "notes": "n" * 300} for text in texts]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if kind == "jsonl":
        (folder / "a.jsonl").write_text(lines)
    elif kind == "gzip":
        (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1))
    elif kind == "utf-16":
        (folder / "a.jsonl").write_text(lines, encoding="utf-16")
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    elif kind == "pickle":
        (folder / "a.pkl").write_bytes(pickle.dumps(records))
    elif kind == "csv":
        with (folder / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    else:
        for index, text in enumerate(texts):
            (folder / f"{index}.py").write_text(text)


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "utf-16", "parquet", "pickle", "csv", "source"])
def test_a_dry_run_is_near_the_real_one_and_writes_nothing(prepare, sources, kind, monkeypatch):
    monkeypatch.setitem(estimating._SAMPLE_BYTES, "none", 500_000)
    rng = random.Random(0)
    texts = [f"{n}{rng.choice(sources)[rng.randrange(999) :][:3000]}" for n in range(1500)]
    save(prepare.shard.parent, kind, texts)
    job = [prepare.shard.parent, "--format", "none", "--seq-len", 600]
    guess = prepare(*job, "--dry-run")
    assert not prepare.prefix.parent.exists() and guess["sampled_records"] < len(texts) / 2
    real = prepare(*job)
    real["dataset_bytes"] = sum(p.stat().st_size for p in prepare.prefix.parent.glob("*.[bi]??"))
    for name in ("read", "rows", "tokens", "dataset_bytes"):
        assert guess[name] == pytest.approx(real[name], rel=0.2), name
    assert guess["estimated_seconds"] >= 0 and guess["disk_bytes"] > guess["dataset_bytes"]


def test_a_dry_run_of_a_small_input_is_exact_and_warns_of_rejects(prepare, codemill, tmp_path):
    write_jsonl(prepare.shard, [{"code": "x=1"}, {"code": ""}, {"kode": "y"}])
    guess = prepare(prepare.shard, "--dry-run", "--cache", tmp_path / "cache")
    assert [guess[name] for name in ("read", "rows", "dropped", "rejected")] == [
        3,
        1,
        {"empty": 1},
        1,
    ]
    assert "33% of the sample is malformed: no `code` field" in prepare.messages
    assert not (tmp_path / "cache").exists()
    flags = ["--output", prepare.prefix, "--tokenizer", "rook-lm", "--dry-run"]
    assert "peak disk" in codemill("prepare", prepare.shard, *flags)[1]


def test_a_job_that_cannot_fit_the_disk_is_refused_before_it_starts(prepare, sources, monkeypatch):
    usage = shutil.disk_usage(prepare.shard.parent)._replace(free=20_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    job = [write_jsonl(prepare.shard, [{"code": code} for code in sources]), "--seq-len", 300]
    message = prepare.fails(*job, "--sliding-stride", 4)
    assert "has 0.02 GB free, and this job needs about" in message and "tokenize:" not in message
    assert not any(prepare.prefix.parent.iterdir())
    large = [*job, "--format", "none", "--sliding-stride", 4]
    assert not prepare(*large, "--dry-run")["fits"]
    assert "this job needs 0." in prepare.fails(*large, "--no-disk-estimate")
    assert prepare(*job, "--format", "none")["rows"]
