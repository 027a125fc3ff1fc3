"""The engine against padded `transformers` batches, on CodeGen-350M's shape with random weights.

Random weights never stop, so each sample's budget is the length of its task's reference solution.
Only those tokens count, and the time includes the prompts.
"""

import argparse
import copy
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.machine import describe_machine
from pipeline.engine.loading import build_engine
from pipeline.engine.request import Options, Request
from pipeline.engine.settings import EngineSettings
from pipeline.records.lines import read_lines
from pipeline.records.parsing import is_blank, parse_record
from pipeline.tokenizer.loading import load_tokenizer

SHAPE = {"n_layer": 20, "n_embd": 1024, "n_head": 16, "rotary_dim": 32, "vocab_size": 51_200}
SAMPLING: dict[str, Any] = {"temperature": 0.2, "top_p": 0.95, "top_k": 50}
BANNED = ("def", "print")
MOST_TOKENS = 128
EOS = 50_256


class Task(NamedTuple):
    prompt: str
    prompt_tokens: int
    budget: int


def read_tasks(path: Path, tokenizer: Any) -> list[Task]:
    tasks = []
    for row in (parse_record(line) for line in read_lines(str(path)) if not is_blank(line)):
        prompt, solution = tokenizer([row["prompt"], row["canonical_solution"]]).input_ids
        tasks.append(Task(row["prompt"], len(prompt), min(len(solution), MOST_TOKENS)))
    return tasks


def ours(model: Any, tokenizer: Any, tasks: list[Task], settings: EngineSettings) -> float:
    """Useful tokens per second."""
    options = [Options(max_tokens=t.budget, seed=0, ban_words=BANNED, **SAMPLING) for t in tasks]
    with build_engine(copy.deepcopy(model), copy.deepcopy(tokenizer), settings) as engine:
        engine.submit(Request("warm up", Options(max_tokens=2))).result()
        started = time.perf_counter()
        futures = [engine.submit(Request(t.prompt, o)) for t, o in zip(tasks, options, strict=True)]
        tokens = sum(len(future.result().samples[0].tokens) for future in futures)
        return tokens / (time.perf_counter() - started)


def padded_batches(model: Any, tokenizer: Any, tasks: list[Task], size: int) -> float:
    """Useful tokens per second. Prompts go by length, and a batch ends at its largest budget."""
    settings = {"do_sample": True, "pad_token_id": EOS, **SAMPLING}
    settings["bad_words_ids"] = tokenizer(list(BANNED)).input_ids

    def generate(prompts: list[str], budget: int) -> None:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
        model.generate(**inputs, max_new_tokens=budget, **settings).cpu()

    generate(["warm up"], 2)
    tasks = sorted(tasks, key=lambda task: task.prompt_tokens)
    started = time.perf_counter()
    for first in range(0, len(tasks), size):
        batch = tasks[first : first + size]
        generate([task.prompt for task in batch], max(task.budget for task in batch))
    return sum(task.budget for task in tasks) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="HumanEval.jsonl, plain or compressed")
    parser.add_argument("--every", type=int, default=1, help="take every Nth task")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[8, 16, 32], help="the peer's"
    )
    parser.add_argument("--tokenizer", default="codegen")
    flags = parser.parse_args()

    torch.set_num_threads(flags.threads)
    torch.manual_seed(0)
    settings = EngineSettings(device=flags.device).resolved(torch.cuda.is_available())
    config = transformers.CodeGenConfig(**SHAPE, bos_token_id=EOS, eos_token_id=EOS)
    model = transformers.CodeGenForCausalLM(config).eval()
    model.to(settings.device, getattr(torch, settings.dtype))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=load_tokenizer(flags.tokenizer).backend,
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        padding_side="left",
    )
    tasks = read_tasks(flags.tasks, tokenizer)[:: flags.every]
    print(
        describe_machine("torch", "transformers"),
        f"{settings.dtype} on {settings.device}",
        sep="; ",
    )
    print(
        f"{len(tasks)} tasks, {sum(task.prompt_tokens for task in tasks):,} prompt tokens, "
        f"{sum(task.budget for task in tasks):,} to generate\n"
    )
    print("| Batch size | transformers, tokens/s | codemill, tokens/s | Ratio |\n|---|---|---|---|")
    for size in flags.batch_sizes:  # In turns, because a machine's speed drifts.
        us = ours(model, tokenizer, tasks, settings)
        them = padded_batches(model, tokenizer, tasks, size)
        print(f"| {size} | {them:.1f} | {us:.1f} | {us / them:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
