import json

import pytest

import pipeline
from tests.references import read_jsonl, stored_bytes, write_jsonl
from tests.task_files import RIGHT, WRONG, humaneval_tasks, samples_of

pytestmark = pytest.mark.usefixtures("in_process")


def test_prepare_gives_the_commands_dataset(codemill, tokenizer_dir, tmp_path):
    shard = write_jsonl(tmp_path / "a.jsonl", [{"code": f"x={n}"} for n in range(9)])
    settings = {"tokenizer": tokenizer_dir, "layout": "packed", "seq_len": 16, "cache": None}
    summary = pipeline.prepare(tmp_path.glob("*.jsonl"), tmp_path / "a", **settings)
    flags = ["--tokenizer", tokenizer_dir, "--layout", "packed", "--seq-len", 16, "--json"]
    printed = json.loads(codemill("prepare", shard, "--output", tmp_path / "b", *flags)[1])
    assert summary.keys() == printed.keys() and summary["kept"] == 9
    assert stored_bytes(tmp_path / "a") == stored_bytes(tmp_path / "b")
    assert len(pipeline.open_dataset(tmp_path / "a")) == summary["rows"]


def test_generate_gives_the_commands_samples(codemill, model_dirs, tmp_path):
    prompts, model = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "x ="}]), model_dirs["gpt2"]
    settings = {"model": model, "n": 2, "max_tokens": 9, "force_words": "def", "device": "cpu"}
    assert pipeline.generate(prompts, tmp_path / "a.jsonl", **settings)["samples"] == 2
    flags = ["--model", model, "-n", 2, "--max-tokens", 9, "--force", "def", "--device", "cpu"]
    assert codemill("generate", prompts, "--output", tmp_path / "b.jsonl", *flags)[0] == 0
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "b.jsonl").read_bytes()


def test_a_prompt_that_fails_raises_once_the_others_are_written(model_dirs, tmp_path, caplog):
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"prompt": None}, {"prompt": "x ="}])
    with pytest.raises(pipeline.InputError, match="1 of the prompts failed"):
        pipeline.generate(prompts, tmp_path / "s.jsonl", model=model_dirs["gpt2"], max_tokens=2)
    assert len(read_jsonl(tmp_path / "s.jsonl")) == 1 and "p.jsonl:1" in caplog.text


def test_score_gives_pass_at_k(tmp_path):
    tasks = write_jsonl(tmp_path / "tasks.jsonl", humaneval_tasks(2))
    samples = write_jsonl(tmp_path / "s.jsonl", samples_of([RIGHT, WRONG], [WRONG, WRONG]))
    assert pipeline.score(samples, tasks, tmp_path / "run", k=2)["pass@2"] == 0.5
    assert pipeline.score(None, tasks, tmp_path / "check", reference=True)["pass@1"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pipeline.prepare("a", "b"), "`tokenizer` is required"),
        (lambda: pipeline.prepare("a", "b", tokenizer="t", seqlen=9), "did you mean `seq_len`"),
        (lambda: pipeline.generate("a", "b", top_p=2), "`top_p` should be less than"),
        (lambda: pipeline.generate("a", "b", engine={}), "`engine` is not a setting"),
        (lambda: pipeline.score("none.jsonl", "none.jsonl", "b"), "none.jsonl"),
    ],
)
def test_a_mistake_raises_input_error(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pipeline.InputError, match=message):
        call()
