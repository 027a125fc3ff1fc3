"""Describe or verify a dataset, show one of its rows, or trace a line of its input."""

# This is a folder with no __init__.py, not jobs/inspect.py, so that it can never hide the standard
# library's `inspect` from a process that has jobs/ on its path.

import sys
from collections.abc import Sequence

from jobs.command import Summary, run_command, table
from jobs.dataset_text import count_rows, row_text, source_text
from jobs.flags import Flags
from pipeline.dataset.inspection import InspectSettings, inspect_dataset

_VERIFIED = "every checksum and index is right"


def describe(summary: Summary) -> str:
    shown = {"row": row_text, "source": source_text, "report": "the report is {}".format}
    if asked := [show(summary[name]) for name, show in shown.items() if name in summary]:
        return "\n".join([*asked, *[_VERIFIED] * summary["verified"]])
    settings, files = summary["settings"], summary["files"].values()
    facts = {
        "layout": f"{settings['layout']} ({', '.join(summary['keys'])})",
        "tokenizer": f"{settings['tokenizer']} ({summary['tokenizer']['vocab_size']:,} ids)",
        "formatter": summary["formatter"],
        "size": f"{sum(file['size'] for file in files):,} bytes in {len(files)} files",
        "verified": _VERIFIED if summary["verified"] else "",
    }
    return table(count_rows(summary) | facts)


def main(argv: Sequence[str]) -> int:
    flags = Flags("inspect", __doc__)
    flags.add_fields(InspectSettings, positional="prefix")
    return run_command(
        flags, argv, lambda values: inspect_dataset(flags.build(InspectSettings, values)), describe
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
