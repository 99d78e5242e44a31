"""A step range's spans on their lanes, and the times at which the event loop was blocked."""

import math
from collections import defaultdict
from itertools import islice

from steptally.analysis.lanes import Span, as_span, lay_out
from steptally.analysis.media import Steps
from steptally.analysis.selection import QueryError
from steptally.analysis.summary import Fields
from steptally.reading.lookup import whole
from steptally.reading.pooling import Shard, is_number, shard_of
from steptally.reading.reader import RunReader
from steptally.schema.layout import HEALTH_STREAM, ROOT_STEP, TIME, TRACE_STREAM

MAX_SPANS = 4000

_MAX_STALLS = 200
_SPAN_KEYS = ("key", "start", "duration", "task", "task_id", ROOT_STEP)
_LAG, _STACK = "loop_lag_s", "blocked_at"
_SLACK_S = 0.05  # The monitor looks less often than the clock ticks.


def timeline(run: RunReader, step: float | None, count: int) -> Fields:
    """Return `count` steps from `step`, or else the last. Times are Unix seconds."""
    streams = run.streams()
    if not (traced := streams.get(TRACE_STREAM) or streams.get(HEALTH_STREAM)):
        raise QueryError(
            f"{run.path} has no spans. Record them with EventStorage(..., trace=True) and "
            "timer(), and the loop's stalls with monitor=True."
        )
    steps = Steps(traced)
    place = steps.around(steps.all[-count:][0] if step is None else step)
    within = (ROOT_STEP, place["step"], place["step"] + count - 1)
    stubs = streams[TRACE_STREAM].stubs(_SPAN_KEYS, within) if TRACE_STREAM in streams else ()
    rows = list(islice(stubs, MAX_SPANS + 1))
    by_shard: dict[Shard, list[Span]] = defaultdict(list)
    for row in rows[:MAX_SPANS]:
        if span := as_span(row) or as_span(whole(row)):  # The index lacks a long name.
            by_shard[shard_of(row)].append(span)
    lanes = [
        {"shard": shard, "spans": list(map(_describe, lane))}
        for shard, spans in by_shard.items()
        for lane in lay_out(spans)
    ]
    notes = [f"only the first {MAX_SPANS:,} spans show."] * (len(rows) > MAX_SPANS)
    stalls = _stalls(streams[HEALTH_STREAM]) if HEALTH_STREAM in streams else []
    inside = [stall for stall in stalls if within[1] <= stall["step"] <= within[2]]
    longest = sorted(stalls, key=lambda stall: -stall["seconds"])[:_MAX_STALLS]
    if shown := inside[:_MAX_STALLS]:
        digests = [(_STACK, each["stack"]) for each in shown if type(each["stack"]) is bytes]
        stacks = streams[HEALTH_STREAM].whole_values(digests)
        shown = [each | {"stack": stacks.get(each["stack"], each["stack"])} for each in shown]
    worst = [{"step": each["step"], "seconds": each["seconds"]} for each in longest]
    return {"place": place, "lanes": lanes, "stalls": shown, "longest": worst, "notes": notes}


def _describe(span: Span) -> Fields:
    seconds = (span.end_us - span.start_us) / 1e6
    return {"key": span.key, "start": span.start_us / 1e6, "seconds": seconds, **span.details}


def _stalls(health: RunReader) -> list[Fields]:
    """A stall's row is logged while it lasts. Any rows after it tell how long it went on."""
    stalls: list[Fields] = []
    for shard, table in health.tables(frozenset({TIME, ROOT_STEP, _LAG, _STACK})).items():
        stall, previous = None, -math.inf
        for row in table.rows():
            if not all(is_number(row.get(key)) for key in (TIME, ROOT_STEP, _LAG)):
                continue
            if _STACK in row:
                stall = {"start": row[TIME] - row[_LAG], "seconds": row[_LAG], "shard": shard}
                stall |= {"step": row[ROOT_STEP], "stack": row[_STACK]}
                stalls.append(stall)
            elif stall and previous <= stall["start"] + stall["seconds"] + _SLACK_S:
                stall["seconds"] = max(stall["seconds"], row[_LAG])
            previous = row[TIME]
    return stalls
