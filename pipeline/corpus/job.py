"""`prepare` from end to end: tokenize, plan, write, publish."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.corpus import existing, fates
from pipeline.corpus.formatting import formatter_version
from pipeline.corpus.layouts.choice import make_layout
from pipeline.corpus.layouts.plan import Plans
from pipeline.corpus.parts import PART_VERSION, Part, PartSummary
from pipeline.corpus.settings import PrepareSettings
from pipeline.corpus.tokenizing import UnitTokenizer
from pipeline.corpus.units import PACES, Unit, make_units
from pipeline.corpus.workspace import Workspace
from pipeline.corpus.writing import write_rows
from pipeline.dataset.manifest import SPLITS, Manifest, Prefix, StoredFile, TokenizerFacts
from pipeline.errors import InputError
from pipeline.progress import progress
from pipeline.records.shards import Shard, find_shards
from pipeline.storage import local_path
from pipeline.tokenizer import closed, codexglue
from pipeline.tokenizer.loading import CorpusTokenizer, load_tokenizer
from pipeline.workers import Hire, Workers

log = logging.getLogger(__name__)


def run_job(settings: PrepareSettings, hire: Hire) -> dict[str, Any]:
    """Make the dataset, or find it already made, and return the summary."""
    if settings.mode == "prompt" and settings.layout == "documents":
        log.warning("`documents` has no labels, so a model would learn the prompts too")
    clock = _StageClock()
    workspace = Workspace(Prefix(local_path(settings.output)))
    search = settings.search(workspace.owns, one_subset=settings.is_codexglue)
    shards, other_files = find_shards(settings.inputs, search)
    tokenizer = _load_tokenizer(settings)
    if closed.is_closed(tokenizer.backend):
        settings = settings.model_copy(update={"format": "none"})
    facts = TokenizerFacts(
        fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        eod_id=tokenizer.eod_id,
        pad_id=tokenizer.pad_id,
    )
    formatter = formatter_version(settings.format)
    provenance: dict[str, Any] = {
        "settings": settings.model_dump(mode="json"),
        "inputs": [asdict(shard) for shard in shards],
        "tokenizer": facts,
        "formatter": formatter,
    }

    with workspace.hold():
        if manifest := existing.find_same_dataset(workspace.prefix, settings, provenance):
            log.info("%s already holds this dataset", workspace.prefix)
            return _summary(workspace.prefix, manifest, "in-process", clock, 0, 0)
        existing.refuse_foreign_files(workspace, settings)
        tokenizer.save(workspace.tokenizer)

        pace = PACES[settings.format]
        recipe = [PART_VERSION, settings.of_parts(), facts.fingerprint, formatter]
        units = make_units(shards, pace, recipe)
        done = workspace.resume(shards, {unit.name for unit in units})
        todo = [unit for unit in units if unit.name not in done]
        if done:
            log.info("resuming: %d of %d units are already tokenized", len(done), len(units))
        seconds = sum(unit.weight for unit in todo) / pace.bytes_per_second
        seconds += sum(unit.weight for unit in units) / PACES["none"].bytes_per_second / 2
        shared = [workspace.tokenizer, Path(shards[0].path), Path(shards[-1].path)]
        workers = hire(seconds, shared)
        clock.lap("start")

        _tokenize(todo, partial(UnitTokenizer, settings, facts, workspace), workers, settings)
        _check_unchanged(shards)
        clock.lap("tokenize")

        parts = [Part(workspace.part(unit.name)) for unit in units]
        for part in parts:
            _check_whole(part.summary, settings)
        field = settings.text_field or fates.main_text_field(parts)
        layout = make_layout(settings, tokenizer, field)
        plans: Plans = {
            SPLITS[index] if settings.split else None: layout.plan(
                [p.sections[index] for p in parts]
            )
            for index, share in enumerate(settings.split or [1])
            if share
        }
        counts = fates.count_fates(parts, plans, settings, other_files)
        fates.write_rejects(units, parts, workspace)
        fates.check_fates(counts, settings, workspace)
        clock.lap("plan")

        files = write_rows(plans, layout, workspace.staged, workers)
        clock.lap("write")

        for path in sorted(workspace.tokenizer.iterdir()):
            files[str(path.relative_to(workspace.staged))] = StoredFile.of(path)
        manifest = Manifest(**provenance, counts=counts, keys=list(layout.keys), files=files)
        workspace.publish(manifest, existing.replaced_files(workspace.prefix))
        clock.lap("publish")
    return _summary(workspace.prefix, manifest, workers.engine, clock, len(units), len(done))


def _load_tokenizer(settings: PrepareSettings) -> CorpusTokenizer:
    tokenizer = load_tokenizer(settings.tokenizer)
    if not settings.is_codexglue:
        return tokenizer
    if closed.is_closed(tokenizer.backend):
        raise InputError(f"--layout {settings.layout} adds tokens, and this vocabulary is closed")
    literals = local_path(settings.literals) if settings.literals else None
    return codexglue.with_special_tokens(tokenizer, literals)


def _tokenize(
    units: Sequence[Unit],
    setup: Callable[[], UnitTokenizer],
    workers: Workers,
    settings: PrepareSettings,
) -> None:
    if not units:
        return
    warned = set()
    with progress("tokenize", sum(unit.weight for unit in units), "B") as advance:
        for weight, summary in workers.map_with_setup(setup, units):
            _check_whole(summary, settings)
            advance(weight)
            if summary.fallback and summary.fallback not in warned:
                warned.add(summary.fallback)
                log.warning("using tokenizers in place of fastokens: %s", summary.fallback)


def _check_whole(summary: PartSummary, settings: PrepareSettings) -> None:
    if summary.cut_short and not settings.allow_truncated:
        raise InputError(
            f"{summary.cut_short}; fetch it again, "
            "or pass --allow-truncated to keep its whole lines"
        )


def _check_unchanged(shards: Sequence[Shard]) -> None:
    for shard in shards:
        if Shard.at(Path(shard.path), shard.kind) != shard:
            raise InputError(f"{shard.path} changed while it was being read; run the job again")


class _StageClock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        started, self._last = self._last, time.perf_counter()
        self.seconds[stage] = round(self._last - started, 3)


def _summary(
    prefix: Prefix, manifest: Manifest, engine: str, clock: _StageClock, units: int, resumed: int
) -> dict[str, Any]:
    return {
        "output": str(prefix),
        "layout": manifest.settings["layout"],
        **manifest.counts.model_dump(),
        "engine": engine,
        "units": units,
        "resumed_units": resumed,
        "seconds": clock.seconds,
    }
