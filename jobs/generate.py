"""Complete a file of prompts, under constraints. The same command again resumes."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from jobs.command import Summary, listing, run_command, table
from jobs.flags import Flags
from pipeline.batch.settings import DEFAULT_SEED, GenerateSettings
from pipeline.cluster.capacity import ReplicaSettings
from pipeline.cluster.generate import generate
from pipeline.engine.request import Options
from pipeline.engine.settings import EngineSettings

log = logging.getLogger("pipeline")


def make_flags() -> Flags:
    flags = Flags("generate", __doc__)
    flags.add_fields(GenerateSettings, "prompts", names={"engine": None, "options": None})
    flags.add_fields(EngineSettings)
    names = {"n": "-n", "force_words": "--force", "ban_words": "--ban", "seed": None}
    flags.add_fields(Options, names=names)
    flags.add("--seed", help=f"decides the samples (default: {DEFAULT_SEED})")
    flags.add_fields(ReplicaSettings)
    flags.add_address()
    return flags


def describe(summary: Summary) -> str:
    def count(name: str, note: str = "") -> str:
        return f"{summary[name]:,}{note}" if summary[name] else ""

    seconds = summary["seconds"]
    speed = f" ({summary['tokens'] / seconds['generate']:,.1f} a second)" if seconds else ""
    rows = {
        "output": summary["output"],
        "prompts": f"{summary['prompts']:,}",
        "  done before": count("resumed"),
        "  failed": count("failed", "; fix them, and run the same command again"),
        "new samples": f"{summary['samples']:,}",
        "  appended": count("appended", " got a forced word only as their budget ran out"),
        "  healed": count("healed"),
        "tokens": count("tokens", speed),
        "engine": summary["engine"],
        "time": listing({stage: round(time, 1) for stage, time in seconds.items()}, " s"),
    }
    return table(rows)


def main(argv: Sequence[str]) -> int:
    flags = make_flags()

    def work(values: dict[str, Any]) -> Summary:
        engine, options = flags.build(EngineSettings, values), flags.build(Options, values)
        settings = flags.build(GenerateSettings, values, engine=engine, options=options)
        for stop in options.stop:
            if "\\n" in stop:
                log.warning("--stop %s has a backslash and an n; for a newline, write $'\\n'", stop)
        return generate(settings, flags.build(ReplicaSettings, values), values.get("address"))

    return run_command(flags, argv, work, describe)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
