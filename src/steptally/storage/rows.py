"""Rows: synchronous, no I/O, and safe from any task, thread or signal handler.

`log` and `put` first try a short path for keys and types that they have just seen. Whatever that
path cannot vouch for takes the general one, which gives the same result or names the fault.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from math import inf
from time import time
from typing import Any

from ormsgpack import OPT_SERIALIZE_NUMPY, packb

from steptally.channel import records
from steptally.channel.producer import Counter
from steptally.layout import ROOT_STEP, STEP, TIME
from steptally.storage.aggregates import Aggregates
from steptally.storage.intake import Intake, Policy
from steptally.storage.shapes import Destination, Shape, ShortPath, no_short_path
from steptally.storage.values import (
    MAX_STEP,
    SCALAR_TYPES,
    RowTooLargeError,
    Snapshot,
    check_key,
    check_step,
    too_large,
)

_MAX_SHAPES = 512
_MAX_CHECKED_KEYS = 1 << 14
_MAX_KEPT_ARRAY_BYTES = 1 << 20
_NOT_OPEN = "This storage is not open, so nothing was logged. Use `async with`, `with` or open()."

# In the pending row, this key says that the aggregates have something to add.
HAS_AGGREGATES: Any = object()

_all_scalars = SCALAR_TYPES.issuperset
_all_str = {str}.issuperset
_prefixes: ContextVar[Mapping["Rows", str]] = ContextVar("steptally_scopes")


class Rows:
    def __init__(self) -> None:
        self._counter = Counter()
        self._root_counter = Counter(None)
        self._channel = 0
        self._pending: dict[str, Any] = {}
        self._aggregates = Aggregates({})
        self._is_scoped = False
        self._shapes: dict[tuple[str, tuple[Any, ...]], Shape] = {}
        self._attach(Intake(refusal=_NOT_OPEN))

    def _attach(self, intake: Intake) -> None:
        self._intake = intake
        self._append = intake.append
        self._forget_short_paths()

    def _forget_short_paths(self) -> None:
        self._short_path: ShortPath = no_short_path
        self._frozen_short_path: ShortPath = no_short_path
        self._checked_keys: set[str] = set()

    @property
    def iter(self) -> int:
        """The step of the next row. Setting it first writes the pending row, at the old step."""
        return self._counter.iter

    @iter.setter
    def iter(self, step: int) -> None:
        step = check_step(step, "iter")
        self._intake.check_open()
        if step != self._counter.iter:
            self._write_pending()
            self._counter.iter = step

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Write one row: at `iter`, which then advances, with the pending values; or at `step`."""
        if type(values) is dict and not self._pending:
            short_path = self._short_path
            if short_path(values, step) or self._log_known_keys(values, step):
                return
        self._log(values, step)

    def _log_known_keys(self, values: dict[str, Any], step: Any) -> bool | None:
        """Try the short path of these keys, which are not those of the last row."""
        given = tuple(values)
        shape = self._shapes.get((self._prefix(), given) if self._is_scoped else ("", given))
        if shape is None:
            return False
        self._short_path = no_short_path if self._is_scoped else shape.short_path
        return shape.short_path(values, step)

    def put(self, key: str, value: Any) -> None:
        """Add a value to the pending row. The last value of a key wins."""
        try:
            if type(value) is float and key in self._checked_keys:
                self._pending[key] = value
                return
        except TypeError:
            pass  # `full_key` says what is wrong with the key.
        key = self.full_key(key)
        value = self._freeze(key, value)
        self._pending[key] = value

    def put_scalars(self, **values: Any) -> None:
        """Put each value, or none if one is refused. detectron2's two options are understood."""
        values.pop("smoothing_hint", None)
        step = values.pop("cur_iter", None)
        self._put_at(values, None if step is None else check_step(step, "cur_iter"))

    def put_scalar(
        self, name: str, value: Any, smoothing_hint: bool = True, cur_iter: int | None = None
    ) -> None:
        """detectron2's `put`. Nothing is smoothed: every value is kept as it is."""
        self._put_at({name: value}, None if cur_iter is None else check_step(cur_iter, "cur_iter"))

    def get_last(self) -> dict[str, Any] | None:
        """Return the last finished row, or None if there is none yet."""
        return self._last_row()

    def _last_row(self, max_bytes: float = inf) -> dict[str, Any] | None:
        if not 0 < len(record := self._counter.last_record) <= max_bytes:
            return None
        ((cells, label, step, at_time, root_step),) = records.unpack_records([record], 1)
        _, kind, keys, unpack = records.unpack_label(label)
        if kind == records.NUMBERS:
            return dict(zip(keys, unpack(cells), strict=True))
        values = cells if kind == records.ROW else records.unpack_values(cells, as_lists=True)
        stamps = {STEP: step, TIME: at_time} | ({} if root_step is None else {ROOT_STEP: root_step})
        return stamps | dict(zip(keys, values, strict=False))

    def full_key(self, key: str) -> str:
        """Return the key as it would be stored, with this task's scopes before it."""
        if type(key) is str and key in self._checked_keys:
            return key
        self._intake.check_open()
        full = check_key(key, self._prefix())
        if not self._is_scoped and len(self._checked_keys) < _MAX_CHECKED_KEYS:
            self._checked_keys.add(full)
        return full

    def scope(self, prefix: str) -> AbstractContextManager[None]:
        """Prefix keys with `prefix/` inside a `with` block, for this task only."""
        return self._prefixed(prefix, nest=True)

    def name_scope(self, name: str) -> AbstractContextManager[None]:
        """detectron2's `scope`, which replaces an outer prefix instead of adding to it."""
        return self._prefixed(name, nest=False)

    @contextmanager
    def _prefixed(self, prefix: str, *, nest: bool) -> Iterator[None]:
        part = check_key(prefix.rstrip("/") if isinstance(prefix, str) else prefix, inside="scope")
        if not self._is_scoped:
            self._is_scoped = True
            self._forget_short_paths()
        outer = _prefixes.get({})
        _prefixes.set({**outer, self: f"{self._prefix() if nest else ''}{part}/"})
        try:
            yield
        finally:
            _prefixes.set(outer)

    def _prefix(self) -> str:
        return _prefixes.get({}).get(self, "") if self._is_scoped else ""

    def _log(self, values: Mapping[str, Any], step: Any) -> None:
        self._intake.check_open()
        if type(values) is not dict:
            if not isinstance(values, Mapping):
                raise TypeError(
                    f"log() takes a mapping of keys to values, not {type(values).__name__}; "
                    "for a single value, use put(key, value)"
                )
            values = dict(values)
        if step is not None:
            step = check_step(step)
        shape = self._find_shape(self._prefix(), tuple(values))
        cells = tuple(values.values())
        if self._pending and (step is None or step > self._counter.iter):
            snapshot = Snapshot(self._intake.max_row_bytes)
            row = {
                key: snapshot.take(cell, key) for key, cell in zip(shape.keys, cells, strict=True)
            }
            if step is None:
                return self._write_pending(row, advance=1)
            self._write_pending()
            return self._write(shape, tuple(row.values()), step, is_plain=True)
        is_plain = _all_scalars(map(type, cells))
        self._write(shape, cells, step, advance=int(step is None), is_plain=is_plain)
        if is_plain:
            self._note_long_way(shape, cells)
        return None

    def _put_at(self, values: Mapping[str, Any], step: int | None) -> None:
        row = {
            (full := self.full_key(key)): self._freeze(full, value) for key, value in values.items()
        }
        self._put_frozen(row, step)

    def _put_frozen(self, row: dict[str, Any], step: int | None) -> None:
        """Add to the pending row or, if `step` is another one, write a row there."""
        self._intake.check_open()
        if step is None or step == self._counter.iter:
            self._pending.update(row)
        elif row:
            shape = self._find_shape("", tuple(row))
            self._write(shape, tuple(row.values()), step, is_plain=True, counter=Counter(step))

    def _freeze(self, key: str, value: Any) -> Any:
        """Return a copy of the value that is sure to fit in a row of its own."""
        if type(value) is float or (type(value) is int and -MAX_STEP < value < MAX_STEP):
            return value
        limit = self._intake.max_row_bytes
        frozen = Snapshot(limit, copy_arrays=True).take(value, key)
        if frozen is not None and not isinstance(frozen, int | float):
            self._pack((key,), (frozen,))
        return frozen

    def _write_pending(
        self, more: dict[str, Any] | None = None, advance: int = 0, policy: Policy | None = None
    ) -> None:
        """Write the pending row, and `more`, at `iter`. If that fails, it stays pending."""
        fresh: dict[str, Any] = {}
        last_record = self._counter.last_record
        taken, self._pending = self._pending, fresh
        try:
            if taken.pop(HAS_AGGREGATES, False):
                taken |= self._aggregates.take()
            row = taken | more if more else taken
            if not row and more is None:
                self._counter.iter += advance
                return
            try:
                self._write_frozen(row, advance, policy)
            except RowTooLargeError:
                self._write_apart(taken, more, advance, policy)
        except BaseException as error:
            # An interrupt may come just after the row went in, and it must not go in again.
            if isinstance(error, Exception) or self._counter.last_record is last_record:
                self._pending = taken | self._pending
            raise

    def _write_frozen(self, row: dict[str, Any], advance: int, policy: Policy | None) -> None:
        """Write, at `iter`, a row whose keys are full and whose values are snapshots."""
        tried = self._frozen_short_path
        if advance and tried(row, None):
            return
        shape, cells = self._find_shape("", tuple(row)), tuple(row.values())
        self._write(shape, cells, None, advance, is_plain=True, policy=policy)
        if shape.short_path in (tried, no_short_path) and _all_scalars(map(type, cells)):
            self._note_long_way(shape, cells)
        self._frozen_short_path = shape.short_path

    def _note_long_way(self, shape: Shape, scalars: tuple[Any, ...]) -> None:
        if shape.is_due():
            shape.specialize(scalars, Destination(self._intake, self._counter, self._root_counter))

    def _write_apart(
        self,
        taken: dict[str, Any],
        more: dict[str, Any] | None,
        advance: int,
        policy: Policy | None,
    ) -> None:
        """Write values that were each accepted, but are too large together, as rows of one step."""
        if more:
            self._pack(tuple(more), tuple(more.values()))
        for row in [{key: value} for key, value in taken.items()] + ([more] if more else []):
            self._write_frozen(row, 0, policy)
            taken.pop(next(iter(row)), None)
        self._counter.iter += advance

    def _find_shape(self, prefix: str, given: tuple[Any, ...]) -> Shape:
        if (shape := self._shapes.get((prefix, given))) is not None:
            return shape
        keys = given
        if prefix or not (self._checked_keys.issuperset(given) and _all_str(map(type, given))):
            keys = tuple([check_key(key, prefix) for key in given])
            if not self._is_scoped and len(self._checked_keys) < _MAX_CHECKED_KEYS:
                self._checked_keys.update(keys)
        if len(self._shapes) >= _MAX_SHAPES:
            self._shapes.clear()
        shape = self._shapes[prefix, given] = Shape(self._channel, given, keys)
        return shape

    def _write(
        self,
        shape: Shape,
        cells: tuple[Any, ...],
        step: int | None,
        advance: int = 0,
        *,
        is_plain: bool,
        counter: Counter | None = None,
        policy: Policy | None = None,
    ) -> None:
        """Write a row at `step`, or at `iter`. `is_plain`: its cells need no snapshot."""
        counter = counter or self._counter
        if is_plain:
            seen = counter.iter
            at = seen if step is None else step
            row = (cells, shape.label, at, time(), self._root_counter.iter)
            try:
                record = packb(row, None, OPT_SERIALIZE_NUMPY)
            except TypeError:
                pass  # An array, or a bad value that the snapshot will name.
            else:
                if self._append(record, counter, seen, (seen if seen > at else at) + advance):
                    return
                if len(record) <= self._intake.max_row_bytes:  # It needs a new segment.
                    start = records.without_ending(record, *row[2:])
                    root = self._root_counter
                    return self._intake.commit([start], start, counter, root, step, advance, policy)
        snapshot = Snapshot(self._intake.max_row_bytes)
        values = [snapshot.take(cell, key) for key, cell in zip(shape.keys, cells, strict=True)]
        body, keepsake = self._pack(shape.keys, values)
        self._intake.commit(body, keepsake, counter, self._root_counter, step, advance, policy)

    def _pack(self, keys: tuple[str, ...], values: Sequence[Any]) -> tuple[list[Any], bytes]:
        """Return the parts of the row's record, and the version of it that `get_last` keeps."""
        packed, arrays = records.pack_values(values)
        kind = records.ARRAY_ROW if arrays else records.ROW
        label = records.pack_label(self._channel, kind, keys)
        array_bytes = sum(array.nbytes for array in arrays)
        if arrays:
            body = records.buffered_body(packed, arrays, label)
        else:
            body = [records.row_body(packed, label)]
        if records.size_of(body) > self._intake.max_row_bytes:
            sizes = [records.size_of_value(value) for value in values]
            raise too_large(keys[sizes.index(max(sizes))], self._intake.max_row_bytes)
        if array_bytes > _MAX_KEPT_ARRAY_BYTES:
            return body, b"".join(records.buffered_body(packed, (), label))
        whole = records.join(body)
        return [whole], whole
