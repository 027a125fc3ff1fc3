"""Run a model on a benchmark, and score it. The same command again resumes.

The generation flags default to the benchmark's usual values, and stops are added to its own.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from jobs.command import Summary, run_command
from jobs.flags import Flags
from jobs.generation_flags import add_generation_flags, build_generation
from jobs.score_text import describe_scores
from pipeline.cluster.score import evaluate
from pipeline.evaluation.settings import EvaluateSettings

_USUAL = {
    "max_tokens": "the most tokens to generate (default: 512, or 100 for a line)",
    "temperature": "0 is greedy (default: 0, or 0.8 with -n)",
    "top_p": "sample from this much probability (default: 1, or 0.95 with -n)",
    "num_beams": "above 1, beam search replaces sampling (default: 1, or 5 for a line)",
    "length_penalty": "beams rank by log-probability / length^this (default: 1, or 0 for a line)",
}


def main(argv: Sequence[str]) -> int:
    flags = Flags("evaluate", __doc__)
    flags.add_fields(EvaluateSettings, names={"k": "-k", "engine": None, "options": None})
    add_generation_flags(flags, without=[*_USUAL, "token_healing", "truncate_prompt"])
    for name, text in _USUAL.items():
        flags.add(f"--{name.replace('_', '-')}", help=text)
    either = argparse.BooleanOptionalAction
    flags.add("--token-healing", action=either, help="(default: on for pass@k, with no --endpoint)")
    flags.add("--truncate-prompt", action=either, help="(default: on, with no --endpoint)")

    def work(values: dict[str, Any]) -> Summary:
        fields, scaling = build_generation(flags, values)
        return evaluate(
            flags.build(EvaluateSettings, values, **fields), scaling, values.get("address")
        )

    return run_command(flags, argv, work, describe_scores)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
