"""pass@k: each distinct program runs once, in the sandbox, on any worker."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.records.tasks import Task, task_key
from pipeline.scoring.estimates import pass_at_k
from pipeline.scoring.folder import Scores, TaskScore
from pipeline.scoring.journal import run_with_journal
from pipeline.scoring.samples import Sample
from pipeline.scoring.sandbox.client import VERDICTS, Program, Sandbox, SandboxSettings
from pipeline.storage import fingerprint
from pipeline.workers import Hire

USUAL_KS = (1, 10, 100)
_SECONDS_PER_PROGRAM = 0.01
_LARGEST_BATCH, _FEWEST_BATCHES = 64, 16


def choose_ks(wanted: Sequence[int], samples: Sequence[Sample]) -> list[int]:
    task_id, fewest = Counter(sample.task.id for sample in samples).most_common()[-1]
    if max(wanted, default=1) > fewest:
        raise InputError(
            f"pass@{max(wanted)} needs {max(wanted)} samples of every task, "
            f"and {task_id} has {fewest}; lower -k"
        )
    return sorted(set(wanted)) or [k for k in USUAL_KS if k <= fewest]


def score_programs(
    samples: Sequence[Sample],
    ks: Sequence[int],
    settings: SandboxSettings,
    imports: Sequence[str],
    hire: Hire,
    journal: Path,
) -> Scores:
    def work(todo: dict[str, Program]) -> Iterator[dict[str, Any]]:
        # Slow samples come in runs, so each batch takes its programs from all over the file.
        items = list(todo.items())
        count = min(len(items), max(math.ceil(len(items) / _LARGEST_BATCH), _FEWEST_BATCHES))
        batches = [dict(items[first::count]) for first in range(count)]
        workers = hire(len(items) * _SECONDS_PER_PROGRAM, ())
        return workers.map_with_setup(partial(Sandbox, settings, imports), batches)

    conditions = [settings.sandbox, settings.limits()]
    programs = [Program(*sample.task.program(sample.row["completion"])) for sample in samples]
    keys = [fingerprint([conditions, program]) for program in programs]
    distinct = dict(zip(keys, programs, strict=True))
    outcomes = run_with_journal(journal, distinct, work, ("score", "programs"))

    results = []
    passes: dict[Task, list[bool]] = defaultdict(list)
    for (task, row), key in zip(samples, keys, strict=True):
        verdict, error = outcomes[key]
        passes[task].append(verdict == "passed")
        results.append(row | {"passed": verdict == "passed", "verdict": verdict, "error": error})
    tasks = [
        TaskScore(
            task_id=task.id,
            fingerprint=task.fingerprint,
            solved=any(passed),
            shares={f"pass@{k}": (pass_at_k(len(passed), sum(passed), k), 1) for k in ks},
        )
        for task, passed in passes.items()
    ]
    verdicts = Counter(result["verdict"] for result in results)
    facts = {
        "samples": len(samples),
        "distinct_programs": len(distinct),
        "verdicts": {verdict: verdicts[verdict] for verdict in VERDICTS},
        "sandbox": {"level": settings.sandbox, **settings.limits()},
    }
    prompts = {task_key(task.id): task.prompt for task in passes}
    return Scores("pass@k", tasks, results, facts, prompts)
