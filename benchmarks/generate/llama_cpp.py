"""SmolLM2-135M-Instruct through `/v1/completions`, beside llama.cpp in f16, which has no CodeGen.

A real model may end early, so each server's own count of tokens is taken. llama.cpp bans no word.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import httpx
import tenacity
from huggingface_hub import snapshot_download

from benchmarks.generate import ours
from benchmarks.generate.work import SAMPLING, Task, Work, spread
from benchmarks.machine import free_port

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SLOTS = (10, 30)  # The better one counts.
_SLOT_TOKENS = 768
# A title, one task in how many, the samples of each, and whether they are all sent at once.
_LOADS = (("One at a time", 16, 1, False), ("At once", 2, 1, True), ("At once", 15, 10, True))


def llama_table(work: Work, source: Path) -> str:
    """`source` is llama.cpp's folder, with `llama-server` built in `build`."""
    files = ["*.json", "*.txt", "model.safetensors"]
    model, gguf = snapshot_download(_MODEL, allow_patterns=files), work.model.with_name("f16.gguf")
    convert = [sys.executable, str(source / "convert_hf_to_gguf.py"), model, "--outtype", "f16"]
    subprocess.run([*convert, "--outfile", str(gguf)], check=True)  # It needs sentencepiece.
    work = replace(work, model=Path(model))

    def their_fields(work: Work, task: Task) -> dict[str, object]:
        return SAMPLING | {"max_tokens": task.budget, "n": work.n, "seed": 0, "min_p": 0}

    before = _speeds(ours.serving(work), work, Work.fields)
    theirs = [_speeds(_serving(source, gguf, each, work), work, their_fields) for each in _SLOTS]
    after = _speeds(ours.serving(work), work, Work.fields)
    lines = ["| Work | Tasks | codemill, tokens/s | llama.cpp | Ratio |", "|---|---|---|---|---|"]
    for (title, every, n, _), *speeds in zip(_LOADS, before, after, *theirs, strict=True):
        us, them = speeds[:2], max(speeds[2:])
        lines.append(
            f"| {title}, n = {n} | {len(spread(work.tasks, every))} | {mean(us):.1f} "
            f"({min(us):.1f} to {max(us):.1f}) | {them:.1f} | {mean(us) / them:.2f}x |"
        )
    return "\n".join(lines)


def _speeds(
    server: AbstractContextManager[str],
    work: Work,
    fields: Callable[[Work, Task], dict[str, object]],
) -> list[float]:
    speeds = []
    with server as url:
        ours.post_all(url, [ours.WARM_UP], partial(fields, work))
        for number, (_, every, n, at_once) in enumerate(_LOADS):
            # Each load starts its prompts in its own way, so that none finds them in a cache.
            tasks = [t._replace(prompt=f"#{number}\n{t.prompt}") for t in spread(work.tasks, every)]
            groups = [tasks] if at_once else [[task] for task in tasks]
            body = partial(fields, replace(work, n=n))
            started = time.perf_counter()
            tokens = sum(ours.post_all(url, group, body) for group in groups)
            speeds.append(tokens / (time.perf_counter() - started))
            print(f"{url}: {tokens} tokens at {speeds[-1]:.1f} a second", file=sys.stderr)
    return speeds


@contextmanager
def _serving(source: Path, gguf: Path, slots: int, work: Work) -> Iterator[str]:
    port = free_port()
    flags = {"model": gguf, "host": "127.0.0.1", "port": port, "threads": work.threads}
    flags |= {"parallel": slots, "ctx-size": slots * _SLOT_TOKENS, "threads-http": 128}
    command = [str(source / "build" / "bin" / "llama-server"), "--log-disable"]
    command += [part for name, value in flags.items() for part in (f"--{name}", str(value))]
    with subprocess.Popen(command) as server:
        try:
            wait = tenacity.Retrying(
                stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(1)
            )
            url = f"http://127.0.0.1:{port}"
            wait(lambda: httpx.get(f"{url}/health", trust_env=False).raise_for_status())
            yield f"{url}/v1/completions"
        finally:
            server.terminate()
