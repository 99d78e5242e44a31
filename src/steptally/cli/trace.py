"""Write a run's spans as Chrome trace JSON: a process for each shard, a thread for each lane."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import click

from steptally.analysis.lanes import Span, as_span, lay_out
from steptally.cli.output import note
from steptally.reading.pooling import Shard, shard_of
from steptally.reading.reader import RunReader
from steptally.schema.layout import TRACE_STREAM, Row


def open_trace(run: RunReader) -> RunReader:
    if TRACE_STREAM not in run.streams():
        raise _no_spans(run)
    return run.stream(TRACE_STREAM)


def write_trace(run: RunReader, rows: Iterable[Row], path: Path) -> int:
    by_shard: dict[Shard, list[Span]] = {shard: [] for shard in run.shards}
    damaged = 0
    for row in rows:
        if span := as_span(row):
            by_shard.setdefault(shard_of(row), []).append(span)
        else:
            damaged += 1
    if damaged:
        note(f"warning: {damaged:,} row(s) of {TRACE_STREAM} are not spans, and were left out.")
    processes = {
        shard or run.path.resolve().name: spans for shard, spans in by_shard.items() if spans
    }
    if not processes:
        raise _no_spans(run)
    # Small whole numbers stay exact in a viewer that turns them into floats of another unit.
    origin_us = min(span.start_us for spans in processes.values() for span in spans)
    with path.open("x", encoding="ascii") as file:
        file.write('{"traceEvents": [')
        for index, event in enumerate(_events(processes, origin_us)):
            file.write(("," if index else "") + "\n" + json.dumps(event))
        file.write(f'\n], "otherData": {json.dumps({"start_unix_us": origin_us})}}}\n')
    return sum(map(len, processes.values()))


def _no_spans(run: RunReader) -> click.ClickException:
    return click.ClickException(
        f"{run.path} has no spans. Record them with EventStorage(..., trace=True) and timer()."
    )


def _events(processes: dict[str, list[Span]], origin_us: int) -> Iterator[dict[str, Any]]:
    thread_ids = count(len(processes) + 1)  # As in an operating system, no id is used twice.
    for pid, (name, spans) in enumerate(processes.items(), start=1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        lanes = lay_out(spans)
        for number, lane in enumerate(lanes):
            track = {"pid": pid, "tid": next(thread_ids)}
            title = f"lane {number:0{len(str(len(lanes) - 1))}}"  # Viewers sort them as text.
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": title}}
            for span in lane:
                times = {"ts": span.start_us - origin_us, "dur": span.end_us - span.start_us}
                yield {"ph": "X", "name": span.key, **track, **times, "args": span.details}
