"""The core in plain Python, which stands in where the C is not built.

The classes, and the functions that follow them, do all that the C does, and define it.
The functions at the end are fast paths that only the C has. Here they decline, as the C may too,
and each names the Python that then does the work.

Any thread or signal handler may append at any instant, so no lock will do: a handler would wait
for the code that it interrupted, or walk into its half-made change. Instead an append is planned
from a copy of the state, and made in one uninterruptible step if the state is still the same.
"""

import re
import socket
import threading
from collections.abc import Callable, Sequence
from io import BytesIO
from itertools import chain, islice, pairwise, starmap
from operator import call, eq, setitem
from time import time
from typing import Any, Literal, Protocol

from steptally.core import blocks, records
from steptally.core.blocks import ACCEPTED, BLOCK_BYTES, HOLDERS, RELEASED
from steptally.core.memory import STORES_REORDER
from steptally.core.records import HEAD, MIN_ROW_WEIGHT, Pending, Record
from steptally.schema.layout import MAX_STEP

Outcome = Literal["accepted", "full", "stale", "closed", "out of steps"]
Call = tuple[Any, ...]  # A function written in C, and its arguments.
State = dict[str, Any]

_MAX_PLAIN_BYTES = 1 << 20
_MAX_BATCH_ROWS = 4096  # A wide CSV pads each of them.
_fence = threading.Lock()
# A release followed by an acquire keeps stores in order, as x86 does by itself.
_FENCE: list[Call] = [(_fence.acquire,), (_fence.release,)] * 2 if STORES_REORDER else []

# As packed int64: the rows' sizes, their steps, and their root steps if those were wanted.
Scanned = tuple[bytes, bytes, bytes]

_NO_ROWS = b"", b"", b""
_COUNTER_SUFFIX = re.compile(rb'/(?:total|per_second)"')


def atomically(conditions: Sequence[Call], changes: Sequence[Call]) -> bool:
    """Make every change if every condition holds, and else none.

    The calls all happen inside `all`, with no bytecode between them. Only between bytecodes does
    CPython switch threads, or run a signal handler or a tracer.
    """
    making = islice(starmap(call, changes), len(changes), None)  # Calls each, and yields nothing.
    return all(chain(starmap(call, conditions), making))


class Queue:
    """The caller's end. With no `area` it counts rows, and keeps none."""

    def __init__(
        self,
        area: memoryview | None,
        max_bytes: int,
        max_row_bytes: int,
        wake_bytes: int,
        wake: Callable[[], object] | None,
    ) -> None:
        self.max_row_bytes = max_row_bytes
        self.state: State = {"position": 0, "rows": 0, "refusal": None}
        self.state["cursor"] = 0  # Where the position is in the area, unless it begins a block.
        self._has_area = area is not None
        self._views = None if area is None else (area, area.cast("Q"))
        self._max_bytes = max_bytes
        self._most_bytes = 0 if area is None else blocks.most_bytes(area)
        self._wake_bytes = wake_bytes
        self._wake = wake
        self._woken_at = 0

    @property
    def refusal(self) -> str | None:
        """Once this is set, only an append that is `closing` gets in."""
        refusal: str | None = self.state["refusal"]
        return refusal

    def refuse(self, reason: str) -> None:
        self.state["refusal"] = reason

    def release(self) -> None:
        """Let go of the area."""
        self._views = None

    def accepted(self) -> tuple[int, int]:
        """Return the position after every record so far, and the number of their rows."""
        state = self.state.copy()
        return state["position"], state["rows"]

    def mark(self, position: int) -> Outcome:
        """Append a MARK, if `position` is still the end of the queue."""
        seen = self.state.copy()
        if seen["refusal"] is not None:
            return "closed"
        head = HEAD.pack(HEAD.size, 0, 0, 0, records.MARK, False, 0, 0.0, 0)
        changes = self.plan(seen, [head], 0, past_cap=True)
        if isinstance(changes, str):
            return changes
        is_in = seen["position"] == position and atomically([(eq, self.state, seen)], changes)
        return "accepted" if is_in else "stale"

    def plan(
        self, seen: State, parts: Sequence[Any], rows: int, *, past_cap: bool
    ) -> list[Call] | Outcome:
        """Return the changes that append `parts` to the queue as it was `seen`."""
        if not (self._has_area and parts):
            return [(setitem, self.state, "rows", seen["rows"] + rows)]
        if (views := self._views) is None:
            return "closed"
        area, words = views
        start, released = seen["position"], words[RELEASED]
        end = start + sum(map(len, parts))
        is_within_cap = past_cap or released >= start or end - released <= self._max_bytes
        if not is_within_cap or end - released > self._most_bytes:
            return "full"

        if end - start <= -start % BLOCK_BYTES:  # Most records fit the block that is begun.
            cursor = seen["cursor"] + end - start
            copies: list[Call] = [(setitem, area, slice(seen["cursor"], cursor), b"".join(parts))]
        else:
            copies, cursor = _copy_across_blocks(area, words, parts, start, end, released)
        moved = {"position": end, "cursor": cursor, "rows": seen["rows"] + rows}
        publish = setitem, words, ACCEPTED, end
        return [*_FENCE, *copies, *_FENCE, publish, (self.state.update, moved)]

    def wake_if_due(self) -> None:
        if (views := self._views) and self._wake:
            position = self.state["position"]
            if position - max(self._woken_at, views[1][RELEASED]) >= self._wake_bytes:
                self._woken_at = position
                self._wake()


def _copy_across_blocks(
    area: memoryview, words: memoryview, parts: Sequence[Any], start: int, end: int, released: int
) -> tuple[list[Call], int]:
    """Return the changes that begin new blocks and copy `parts`, and where those end in `area`."""
    changes: list[Call] = []
    holders = blocks.holders_in(words).tolist()
    for number in range(-(-start // BLOCK_BYTES), -(-end // BLOCK_BYTES)):
        free = (at for at, held in enumerate(holders) if held * BLOCK_BYTES <= released)
        if (index := next(free, None)) is None:
            break
        holders[index] = number + 1
        changes.append((setitem, words, HOLDERS + index, number + 1))
    warm = blocks.warm_starts(holders)
    for part in parts:
        for place in blocks.places(area, warm, start, start + len(part)):
            size = place.stop - place.start
            changes.append((setitem, area, place, part[:size]))
            part, start = part[size:], start + size
    return changes, blocks.block_start(area, warm, end // BLOCK_BYTES) + end % BLOCK_BYTES


class Calls(Protocol):
    """The calls for which the C has shortcuts. What it cannot vouch for, it passes on."""

    def log(self, values: Any, step: Any = None, *, root_step: Any = None) -> None: ...
    def log_batch(self, columns: Any, steps: Any = None, *, root_step: Any = None) -> None: ...
    def put(self, key: str, value: Any) -> None: ...
    def put_all(self, values: Any) -> None: ...
    def step(self, flush: bool = False) -> None: ...
    def observe(self, key: str, value: Any, weight: Any = 1) -> None: ...


class Appender:
    """One stream's counter, pending row and last row, which change as its records go in."""

    def __init__(
        self, queue: Queue, stream: int, step: int, root: "Appender | None", general: Calls
    ) -> None:
        self.pending: Pending = {}
        # `Aggregates` keeps these two here, because the C's shortcuts end steps too.
        self.windows: dict[str, bytes] = {}
        self.sums_written_at = 0.0
        self.get_prefix: Callable[[], str] | None = None  # Set once a scope has been used.
        self.log_batch, self.step = general.log_batch, general.step
        self.put, self.put_all, self.observe = general.put, general.put_all, general.observe
        self._general = general
        self._queue = queue
        self._stream = stream
        self._root = root
        self._state: State = {"iter": step, "next_step": step, "turn": 0}
        self._state |= {"reserved_end": 0, "last": None, "edit": None}

    @property
    def iter(self) -> int:
        return int(self._state["iter"])

    @iter.setter
    def iter(self, step: int) -> None:
        self._state["iter"] = step

    @property
    def next_step(self) -> int:
        """One past the highest step that a `log` was given. Streams' rows carry no lower one."""
        return int(self._state["next_step"])

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._state["next_step"] = step

    @property
    def reserved_end(self) -> int:
        """The position in the queue at which this stream's newest RESERVED record ends."""
        return int(self._state["reserved_end"])

    @property
    def turn(self) -> int:
        """How often pending values have been written."""
        return int(self._state["turn"])

    def last(self) -> tuple[bytes, bytes] | None:
        """Return the head of the last row, and what was kept of its body."""
        last: tuple[bytes, bytes] | None = self._state["last"]
        return last

    def log(self, values: Any, step: Any = None, *, root_step: Any = None) -> None:
        """Write one row. This is the twin's only shortcut, for a flat dict of plain values."""
        if root_step is not None or not self._try_log(values, step):
            self._general.log(values, step, root_step=root_step)

    def _try_log(self, values: Any, step: Any) -> bool:
        """Do all that the general way would, or change nothing and return False."""
        queue = self._queue
        queue_seen, seen = queue.state.copy(), self._state.copy()
        at = seen["iter"] if step is None else step
        if type(at) is not int or not -MAX_STEP < at < MAX_STEP:
            return False
        is_scoped = self.get_prefix and self.get_prefix()
        if self.pending or is_scoped or queue_seen["refusal"] is not None:
            return False
        packed = records.pack_flat(values)
        if packed is None or (size := len(packed)) > queue.max_row_bytes:
            return False

        has_root, root_step = self._root_stamp(None)
        head = HEAD.pack(
            HEAD.size + size, size, 1, self._stream, records.ROW, has_root, at, time(), root_step
        )
        changes = queue.plan(queue_seen, (head, packed), 1, past_cap=False)
        if isinstance(changes, str):
            return False
        moved = {"iter": at + 1, "last": (head, packed)}
        if step is not None:
            moved.update(iter=max(seen["iter"], at), next_step=max(seen["next_step"], at + 1))
        changes.append((self._state.update, moved))
        return self._commit(queue_seen, seen, changes)

    def hold(self, values: Pending) -> Outcome:
        """Add to the pending row."""
        while (seen := self._queue.state.copy())["refusal"] is None:
            if self.iter >= MAX_STEP:
                return "out of steps"
            changes = [(self.pending.update, values), (setitem, self._state, "edit", object())]
            if atomically([(eq, self._queue.state, seen)], changes):
                return "accepted"
        return "closed"

    def append(
        self,
        new: Sequence[Record],
        kept: bytes | None,
        taken: tuple[int, int, Pending] | None,
        at_time: float | None,
        closing: bool,
        root_step: int | None = None,
    ) -> Outcome:
        """Stamp and append all the records, and move the counter; or else change nothing.

        `kept` makes the final record the last row. `taken` is the turn and the counter that the
        records were planned from, and the pending values that they hold. Those leave the pending
        row, unless the plan is stale. `at_time` and `root_step` are by default the present ones.
        """
        bodies = [[_as_bytes(part) for part in record.parts] for record in new]
        at_time = time() if at_time is None else at_time
        queue, rows = self._queue, sum([record.rows for record in new])
        ended = [each.step + 1 for each in new if each.step is not None and each.advance == 0]
        while True:
            queue_seen, seen = queue.state.copy(), self._state.copy()
            if queue_seen["refusal"] is not None and not closing:
                return "closed"
            if taken and taken[:2] != (seen["turn"], seen["iter"]):
                return "stale"
            if (stamped := self._stamp(new, bodies, seen["iter"], at_time, root_step)) is None:
                return "out of steps"
            parts, last_head, counter = stamped
            changes = queue.plan(queue_seen, parts, rows, past_cap=closing)
            if isinstance(changes, str):
                return changes

            changes.append((setitem, self._state, "iter", counter))
            if ended:
                changes.append((setitem, self._state, "next_step", max(seen["next_step"], *ended)))
            if new and new[-1].kind == records.RESERVED:
                end = queue_seen["position"] + sum(map(len, parts))
                changes.append((setitem, self._state, "reserved_end", end))
            if kept is not None:
                changes.append((setitem, self._state, "last", (last_head, kept)))
            if taken:
                pending, written = self.pending.copy(), taken[2]
                newer = {k: v for k, v in pending.items() if written.get(k, written) is not v}
                changes += [(self.pending.clear,), (self.pending.update, newer)]
                changes.append((setitem, self._state, "turn", seen["turn"] + 1))
            if self._commit(queue_seen, seen, changes):
                return "accepted"

    def _commit(self, queue_seen: State, seen: State, changes: list[Call]) -> bool:
        """Make the changes, unless the queue or this stream has changed since it was seen."""
        is_in = atomically([(eq, self._queue.state, queue_seen), (eq, self._state, seen)], changes)
        if is_in:
            self._queue.wake_if_due()
        return is_in

    def _root_stamp(self, given: int | None) -> tuple[bool, int]:
        if not self._root:
            return False, 0
        return True, max(self._root.iter, self._root.next_step) if given is None else given

    def _stamp(
        self,
        new: Sequence[Record],
        bodies: list[list[Any]],
        counter: int,
        at_time: float,
        root_step: int | None,
    ) -> tuple[list[Any], bytes, int] | None:
        """Return the heads and bodies, the final head, and the counter after them all."""
        root = self._root_stamp(root_step)
        parts, head = [], b""
        for (kind, _, _, step, advance, rows), body in zip(new, bodies, strict=True):
            step = counter if step is None else step
            if step + (advance or 1) > MAX_STEP:
                return None
            if advance is not None:
                counter = max(counter, step) + advance
            if body:
                sizes = HEAD.size + sum(map(len, body)), len(body[0]), rows
                head = HEAD.pack(*sizes, self._stream, kind, root[0], step, at_time, root[1])
                parts += [head, *body]
        return parts, head, counter


def _as_bytes(part: Any) -> memoryview:
    view = memoryview(part)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def try_send(end: socket.socket, message: bytes, flags: int) -> bool:
    """Send on a socket that never blocks. The C keeps the GIL, which is slow to get back."""
    try:
        return bool(end.send(message, flags))
    except OSError:
        return False


def measure(data: bytes, max_bytes: int) -> tuple[int, int, int, bool]:
    """Find a batch at the start of `data`: whole records, or one of which only the head is there.

    It ends at a mark, before a reserved record, or once it would take `max_bytes` as rows. Return
    its size, its rows, how many of its bytes the C cannot encode, and whether it ends at a mark.
    """
    size = rows = unusual = weight = 0
    while size + HEAD.size <= len(data) and weight < max_bytes and rows < _MAX_BATCH_ROWS:
        head = records.read_head(data, size)
        if head.kind == records.RESERVED or (size and size + head.size > len(data)):
            break
        size += head.size
        if head.kind == records.MARK:
            return size, rows, unusual, True
        rows += head.rows
        weight += max(head.size, head.rows * max(HEAD.size + head.map_size, MIN_ROW_WEIGHT))
        is_plain = head.kind == records.ROW and head.map_size <= _MAX_PLAIN_BYTES
        unusual += 0 if is_plain or head.kind == records.COLUMNS else head.size
    return size, rows, unusual, False


def last_counts(lines: bytes, /) -> dict[bytes, int]:
    """Return, for each key of `count()`, where the last whole JSON line that has it starts.

    Such a line names the key twice in a row, with `/total` and with `/per_second`.
    """
    starts, start = {}, 0
    for line in BytesIO(lines):
        *before_suffixes, _ = _COUNTER_SUFFIX.split(line)
        if before_suffixes and line.endswith(b"\n"):
            names = [text.rpartition(b'"')[2] for text in before_suffixes]
            starts.update({name: start for name, following in pairwise(names) if name == following})
        start += len(line)
    return starts


def widen_singles(singles: bytes, /) -> bytes:
    """Return, for each packed float32, the float64 with the fewest digits that rounds to it."""
    import numpy as np

    exact = np.frombuffer(singles, "<f4")
    with np.printoptions(legacy=False), np.errstate(all="ignore"):
        short = exact.astype("S24").astype("<f8")  # numpy 1 spells out up to 16 whole digits.
        # The digits of 7.038531e-26 become its neighbour if they are read as a float64 first.
        return np.where(short.astype("<f4") == exact, short, exact).astype("<f8").tobytes()


# Fast paths that only the C has.


def learn_scalar(sample: Any, kind: str) -> None:
    """Show the C a numpy scalar, so that it takes the next of that type. Here, `Snapshot` does."""


def split(data: bytes | memoryview) -> list[Any]:
    """Return the bytes, for `records.unpack`. The C gives runs of `ParsedRows` where it can.

    Each stream's rows keep their order.
    """
    return [bytes(data)]


def array_moments(values: Any, /) -> tuple[float, float, float, float] | None:
    """Return None, and `moments_of` uses numpy. The C gives the sum, the count and the extremes."""


def masked_floats(values: Any, mask: Any, /) -> bytes | None:
    """Return None, and numpy applies the mask. The C gives the floats that count, as doubles."""


def deviations(values: Any, origin: float, /) -> tuple[float, float] | None:
    """Return None, and `deviations_of` uses numpy. The C gives that result for weights of 1."""


def fill_buckets(buckets: bytes, values: Any, /) -> bytes | None:
    """Return None, and the `Sketch` sorts. The C gives its buckets with these doubles added."""


def transpose(
    lines: bytes, wanted: frozenset[str] | None, is_trusting: bool = False
) -> tuple[int, list[tuple[str, bytes, str, Any]]] | None:
    """Return None: the reader parses the lines. Where it can, the C gives their count and columns.

    A column is its key as JSON spells it, nested ones joined; the rows that have a value, as
    uint32; and a struct code with packed numbers, or "" with a list. If it is trusting, it may pass
    a line whose other keys have misspelt numbers in a list.
    """


def csv_held_keys(delimiter: bytes, block: bytes, /) -> tuple[int, dict[str, None]]:
    """Take no row, and `CsvFile` reads them all. The next function does likewise.

    The C takes a block's first rows, and gives their size and the keys in their `_extra` cells.
    """
    return 0, {}


def csv_widened(
    delimiter: bytes, added: int, places: dict[str, int] | None, block: bytes, /
) -> tuple[int, bytes]:
    """The C gives the size of the rows that it takes, and those rows with `added` more cells.

    With `places`, those cells replace `_extra`, and have its values.
    """
    return 0, b""


def scan_jsonl(wants_root: bool, block: bytes, /) -> Scanned:
    """Take no row, and the sink's own `scan` reads them all. The other two scans do likewise.

    The C takes a block's rows up to the first that is not whole, or not as steptally writes it.
    """
    return _NO_ROWS


def scan_csv(
    delimiter: bytes,
    quote: bytes,
    step_column: int,
    root_column: int,
    wants_root: bool,
    block: bytes,
    /,
) -> Scanned:
    return _NO_ROWS


def scan_events(wants_root: bool, block: bytes, /) -> Scanned:
    return _NO_ROWS
