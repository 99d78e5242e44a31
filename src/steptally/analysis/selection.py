"""Turn paths and key patterns into runs, streams and keys."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from steptally.errors import ReadError, SteptallyError
from steptally.formats.records import suggest
from steptally.reading.outlines import Outline
from steptally.reading.reader import RunReader, open_reader, reader_at
from steptally.reading.search import find_runs
from steptally.schema.layout import INTERNAL_STREAMS, ROOT_STEP, STEP, TRACE_STREAM


class QueryError(SteptallyError):
    """The runs do not have what was asked for, such as a key or a stream."""


class Part(NamedTuple):
    """A run's own rows, or one of its streams, whose keys are shown as `stream:key`."""

    stream: str | None
    run: RunReader

    def label(self, key: str) -> str:
        return key if self.stream is None else f"{self.stream}:{key}"

    def matches(self, key: str, pattern: str) -> bool:
        return matches(key, pattern) or matches(self.label(key), pattern)


def open_runs(paths: Sequence[Path], step_key: str | None) -> list[RunReader]:
    """A folder of runs stands for all of them. A run does not stand for those nested in it."""
    runs: dict[str, RunReader] = {}
    for path in paths:
        below = find_runs(path)
        # Where there is no run, opening the path says why.
        first = next(below, None) or open_reader(path).path
        for found in [first] if first == path else [first, *below]:
            run = reader_at(found, step_key)
            # Each folder of a resumed wandb run stands for the whole run.
            runs.setdefault(os.path.realpath([*run.wandb_files(), found][0]), run)
    return list(runs.values())


def open_stream(
    path: Path, stream: str | None, step_key: str | None, labels: Iterable[str] = ()
) -> tuple[RunReader, str]:
    """Open the stream that is named, or else the one that a label such as `stream:key` names.

    Also return the prefix that such labels have.
    """
    run = open_reader(path, step_key)
    labels = [label for label in labels if ":" in label]
    if stream is None and labels:
        named = [name for name in run.streams() if any(x.startswith(f"{name}:") for x in labels)]
        if named[1:]:
            raise QueryError(f"one stream can be read at a time, not {' and '.join(named)}.")
        stream = next(iter(named), None)
    try:
        return (run, "") if stream is None else (run.stream(stream), f"{stream}:")
    except KeyError as error:
        raise QueryError(error.args[0]) from None


def hint_streams(run: RunReader) -> str:
    return f" Its streams (--stream): {', '.join(run.streams())}." if run.streams() else ""


def parts_of(run: RunReader) -> Iterator[Part]:
    yield Part(None, run)
    own_files = set(run.files())
    for name, stream in run.streams().items():
        # drytorch's models are streams, and their files are the run's own as well.
        if own_files.isdisjoint(stream.files()):
            yield Part(name, stream)


def with_samples_pooled(part: Part) -> Part:
    """Put a stream on the run's steps if its rows are several shards' samples, such as rollouts.

    Each shard numbers its own samples, so rows that share a number have nothing in common.
    Samples are told from measurements by a text or a list in every row.
    """
    run = part.run
    if run.step_key or part.stream in (None, *INTERNAL_STREAMS) or len(run.writers) < 2:
        return part
    shards = run.outlines(with_reserved=True).values()

    def has_samples(outlines: dict[str, Outline]) -> bool:
        rows, steps = outlines[STEP].count, outlines.get(ROOT_STEP, Outline())
        in_every_row = [each for each in outlines.values() if each.count == rows]
        has_steps = steps.count == rows and steps.varies
        return has_steps and not all(each.is_numeric for each in in_every_row)

    if len(shards) < 2 or not all(map(has_samples, shards)):
        return part
    return part._replace(run=replace(run, step_key=ROOT_STEP))


def pool_samples(
    parts: Iterable[Part], patterns: Sequence[str] = ()
) -> tuple[list[Part], list[str]]:
    """Return the parts with their samples pooled, and notes on those that the patterns fit."""
    pooled, notes = [], []
    for part in parts:
        pooled.append(new := with_samples_pooled(part))
        keys = () if new is part else part.run.metrics()
        if any(part.matches(key, pattern) for key in keys for pattern in patterns or ["*"]):
            notes.append(
                f"the shards' rows of {part.stream} are averaged by the run's step. "
                f"--step-key {STEP} shows them by their own numbers."
            )
    return pooled, notes


def parts_with_steps(run: RunReader, patterns: Sequence[str] = ()) -> tuple[list[Part], list[str]]:
    """Return the parts that have the column of `--step-key`, and notes on those left out."""
    if run.step_key is None:
        return list(parts_of(run)), []
    kept, errors, notes = [], {}, []
    for part in parts_of(run):
        try:
            next(part.run.rows(), None)
            kept.append(part)
        except ReadError as error:
            errors[part] = error
    for part, problem in errors.items():
        if not kept:
            raise problem
        # Any other damage than the missing column is raised here.
        keys = replace(part.run, step_key=None).metrics()
        if any(part.matches(key, pattern) for key in keys for pattern in patterns or ["*"]):
            reason = f"none has {run.step_key!r} as a step"
            notes.append(f"{part.run.path}'s own rows are left out: {reason}.")
    return kept, notes


def choose_parts(
    runs: Sequence[RunReader],
    patterns: Sequence[str],
    stream: str | None,
    *,
    last_run: bool = False,
) -> tuple[list[tuple[str, Part]], list[str]]:
    """Return the parts to look in, each with its run's name, and notes on them."""
    chosen, notes = [], []
    for run in runs:
        parts, left_out = parts_with_steps(run, [f"{stream}:*"] if stream else patterns)
        notes += left_out
        if stream:
            parts = [part for part in parts if part.stream == stream]
        elif not patterns:
            parts = [part for part in parts if part.stream != TRACE_STREAM]
        if not last_run:  # That keeps one value a step, and would drop the other samples.
            parts, pooling_notes = pool_samples(parts, patterns)
            notes += pooling_notes
        chosen += [(str(run.path), part) for part in parts]
    if stream and not chosen:
        known = list(dict.fromkeys(name for run in runs for name in run.streams()))
        raise QueryError(f"no run has the stream {stream!r}. {suggest(stream, known)}")
    return chosen, notes


def matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)


def is_within(key: str, outer: str) -> bool:
    """Is the key `outer` itself, or nested in it?"""
    return key == outer or key.startswith(f"{outer}/")


def no_such_key(pattern: str, labels: Iterable[str]) -> QueryError:
    hint = suggest(pattern, list(dict.fromkeys(labels)))
    return QueryError(f"no numbers were logged under {pattern!r}. {hint}")
