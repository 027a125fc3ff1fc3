"""The engine against its peers, on CodeGen-350M's shape with random weights.

Random weights never stop, so each sample's budget is the length of its task's reference solution.
Only those tokens count, and the time includes the prompts. Every run has a process of its own.
A machine's speed drifts, so ours runs before and after the peers, and its runs are averaged.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple, TypeVar

import torch

from benchmarks.generate import ours, peers
from benchmarks.generate.step import step_table
from benchmarks.generate.work import SHAPE, Work, read_tasks, save_model, spread
from benchmarks.machine import describe_machine

_T = TypeVar("_T")
_CPU_PARTS = ("n1", "n10", "beam", "int8", "constraints", "serve", "step", "latency")
_GPU_PARTS = ("n20", "step")


class Peer(NamedTuple):
    name: str
    variants: dict[str, Callable[[Work], float]]  # The fastest of them counts.
    work: Work | None = None  # If it is not ours.
    turns: int = 1


def comparisons(
    part: str, work: Work, sizes: list[int] | None
) -> Iterator[tuple[str, Work, list[Peer]]]:
    def thinned(work: Work, every: int) -> Work:
        return replace(work, tasks=spread(work.tasks, every))

    def batched(name: str, peer: Callable[..., float], *usual: int) -> Peer:
        return Peer(name, {f"batch {size}": partial(peer, size=size) for size in sizes or usual})

    if part == "n1":  # One at a time, the number of tasks has no bearing on the speed.
        handler = Peer("The handler", {"": peers.handler}, thinned(work, 16))
        yield "n = 1", work, [handler, batched("transformers", peers.padded, 16, 32)]
    elif part == "n10":
        ten = replace(thinned(work, 16), n=10)
        yield "n = 10", ten, [batched("transformers", peers.padded, 10, 20)]
    elif part == "n20":
        yield "n = 20", replace(work, n=20), [batched("transformers", peers.padded, 80, 160, 320)]
    elif part == "beam":
        beams = replace(thinned(work, 8), beams=5)
        fewer, short = thinned(beams, 4), partial(peers.handler, keep_budgets=True)
        handlers = [Peer("The handler", {"": peers.handler}, fewer)]
        yield (
            "5 beams",
            beams,
            [*handlers, Peer("The handler, with our budgets", {"": short}, fewer)],
        )
    elif part == "int8":
        one = replace(work, dtype="int8")
        yield "n = 1, int8", one, [batched("CTranslate2", peers.ctranslate, 16, 32)]
        ten = replace(thinned(one, 16), n=10)
        yield "n = 10, int8", ten, [batched("CTranslate2", peers.ctranslate, 10, 20)]
    elif part == "constraints":
        few = thinned(work, 8)
        yield "n = 1", few, [Peer("No bans", {"": ours.bare}, replace(few, constrained=False), 3)]
    elif part == "serve":
        yield "n = 1", thinned(work, 4), [Peer("Through Serve", {"": ours.served}, turns=2)]


def apart(run: Callable[[Work], _T], work: Work) -> _T:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (work.threads,)) as pool:
        return pool.submit(run, work).result()


def speed(label: str, run: Callable[[Work], float], work: Work) -> float:
    seconds = apart(run, work)
    print(f"{label}: {work.useful_tokens} tokens in {seconds:.1f} s", file=sys.stderr, flush=True)
    return work.useful_tokens / seconds


def compare(title: str, work: Work, rivals: list[Peer]) -> Iterator[str]:
    us = [speed(title, ours.bare, work)]
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(max(peer.turns for peer in rivals)):
        for peer in rivals:
            for variant, run in peer.variants.items():
                label = f"{peer.name} {variant}"
                speeds[peer.name, variant].append(speed(label, run, peer.work or work))
        us.append(speed(title, ours.bare, work))
    for peer in rivals:
        them, best = max((mean(speeds[peer.name, variant]), variant) for variant in peer.variants)
        yield (
            f"| {title} | {len(work.tasks)} | {mean(us):.1f} ({min(us):.1f} to {max(us):.1f}) "
            f"| {', '.join(filter(None, [peer.name, best]))} | {len((peer.work or work).tasks)} "
            f"| {them:.1f} | {mean(us) / them:.2f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="HumanEval.jsonl, plain or compressed")
    parser.add_argument("--only", nargs="+", choices=sorted({*_CPU_PARTS, *_GPU_PARTS}))
    parser.add_argument("--every", type=int, default=1, help="take one task in this many")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="the peers', in sequences")
    parser.add_argument("--layers", type=int, default=SHAPE["n_layer"], help="fewer, for a trial")
    parser.add_argument("--tokenizer", default="codegen")
    flags = parser.parse_args()
    cuda = flags.device == "cuda"
    parts = flags.only or (_GPU_PARTS if cuda else _CPU_PARTS)

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        save_model(model, flags.tokenizer, n_layer=flags.layers)
        tasks = spread(read_tasks(flags.tasks, model), flags.every)
        work = Work(model, tasks, flags.device, flags.threads, "float16" if cuda else "float32")
        device = torch.cuda.get_device_name() if cuda else f"{flags.threads} threads"
        print(f"{describe_machine('torch', 'transformers')}; {work.dtype} on {device}\n")
        print("| Work | Tasks | Bare engine, tokens/s | Against | Tasks | Tokens/s | Ratio |")
        print("|---|---|---|---|---|---|---|")
        for part in parts:
            for comparison in comparisons(part, work, flags.batch_sizes):
                for line in compare(*comparison):
                    print(line, flush=True)
        for part, table in (("step", step_table), ("latency", ours.first_token_table)):
            if part in parts:
                print(f"\n{apart(table, work)}", flush=True)


if __name__ == "__main__":
    main()
