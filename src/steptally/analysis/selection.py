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


def pool_samples(
    parts: Sequence[Part], patterns: Sequence[str] = ()
) -> tuple[list[Part], list[str]]:
    """Put streams of samples, such as rollouts, on the run's steps, and give notes on that.

    A sample's own number says little, and shards' rows that share one have nothing in common.
    Streams of one name go together, so that their runs share an axis.
    """
    if not (streams := {part.stream for part in parts if _has_samples(part)}):
        return list(parts), []
    from steptally.analysis.axes import by_run_step  # It loads numpy.

    pooled = [p._replace(run=by_run_step(p.run)) if p.stream in streams else p for p in parts]
    notes = {
        f"the rows of {part.stream} are averaged by the run's step. "
        f"--step-key {STEP} shows them by their own numbers.": None
        for part in parts
        for key in (part.run.metrics() if part.stream in streams else ())
        if any(part.matches(key, pattern) for pattern in patterns or ["*"])
    }
    return pooled, list(notes)


def _has_samples(part: Part) -> bool:
    """Samples are told from measurements by a long text or a list in every row."""
    if part.run.step_key or part.stream in (None, *INTERNAL_STREAMS):
        return False
    return any(
        outlines.get(ROOT_STEP, Outline()).varies
        and any(
            each.has_digests and each.count == outlines[STEP].count for each in outlines.values()
        )
        for outlines in part.run.outlines(with_reserved=True).values()
    )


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
        chosen += [(str(run.path), part) for part in parts]
    if stream and not chosen:
        known = list(dict.fromkeys(name for run in runs for name in run.streams()))
        raise QueryError(f"no run has the stream {stream!r}. {suggest(stream, known)}")
    if last_run:  # That keeps one value a step, and would drop the other samples.
        return chosen, notes
    parts, pooling_notes = pool_samples([part for _, part in chosen], patterns)
    named = [(name, part) for (name, _), part in zip(chosen, parts, strict=True)]
    return named, notes + pooling_notes


def matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)


def is_within(key: str, outer: str) -> bool:
    """Is the key `outer` itself, or nested in it?"""
    return key == outer or key.startswith(f"{outer}/")


def no_such_key(pattern: str, labels: Iterable[str]) -> QueryError:
    hint = suggest(pattern, list(dict.fromkeys(labels)))
    return QueryError(f"no numbers were logged under {pattern!r}. {hint}")
