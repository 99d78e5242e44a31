"""What is worked out once for a set of keys, so that their rows cost as little as possible.

A set that keeps coming back gets a function of its own, which looks up each key, checks that each
value has the type it had before, packs them all in one call and appends the record. As with
dataclasses, the function is generated; no key or value is ever part of its source.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from time import time
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ormsgpack import OPT_SERIALIZE_NUMPY, packb

from steptally.channel import records
from steptally.channel.producer import INLINE_APPEND, Counter
from steptally.channel.segments import ONE_RECORD
from steptally.layout import ROOT_STEP, STEP, TIME
from steptally.storage.intake import Intake
from steptally.storage.values import MAX_STEP

# Takes `log`'s arguments. It returns True if it logged the row, and else has changed nothing.
ShortPath = Callable[[dict[str, Any], Any], bool | None]

_FIRST_SHORT_PATH_AT = 4
_MAX_KEYS = 512
_INTEGERS = ("int", "int64", "int32", "int16", "int8", "uint32", "uint16", "uint8")
_STRUCT_CODES = {"float": "d", "float64": "d", "float32": "f", "bool": "?"}
_STRUCT_CODES |= dict.fromkeys(_INTEGERS, "q")

_SOURCE = """
def log_row(values, step):
    if len(values) != {count}:
        return False
    at = seen = counter.iter
    if step is None:
        then = seen + 1
    elif type(step) is int and 0 <= step < {max_step}:
        at, then = step, step if step > seen else seen
    else:
        return False
    try:
        {lookups}
        if not ({checks}):
            return False
        record = {packing}
    except refusals:
        return False
    {appending}
"""
_AS_NUMBERS = "pack(before, at, time(), {names}, after)"
_AS_NUMBERS_OF_A_STREAM = "pack(before, at, time(), root.iter, {names}, after)"
_AS_ROW = (
    "pack((({names},), label, at, time(), root.iter), None, with_numpy); "
    "size = len(record); cursor_step = size + one_record"
)
_CALL_APPEND = "return append(record, counter, seen, then)"
_CONSTANTS = {
    "time": time,
    "refusals": (KeyError, TypeError, struct.error),
    "with_numpy": OPT_SERIALIZE_NUMPY,
    "one_record": ONE_RECORD,
    "nothing": (),
}


class Destination(NamedTuple):
    intake: Intake
    counter: Counter
    root_counter: Counter


def no_short_path(values: dict[str, Any], step: Any) -> bool:
    return False


class Shape:
    """Checked keys, as given and as stored."""

    __slots__ = ("_channel", "_given", "_next_attempt", "_uses", "keys", "label", "short_path")

    def __init__(self, channel: int, given: tuple[str, ...], keys: tuple[str, ...]) -> None:
        self.keys = keys
        self.label = records.pack_label(channel, records.ROW, keys)
        self.short_path: ShortPath = no_short_path
        self._channel = channel
        self._given = given
        self._uses = 0
        self._next_attempt = _FIRST_SHORT_PATH_AT

    def is_due(self) -> bool:
        """Note a row that took the long way. Types that keep changing are followed ever less."""
        self._uses += 1
        return self._uses >= self._next_attempt and 0 < len(self.keys) <= _MAX_KEYS

    def specialize(self, scalars: Sequence[Any], to: Destination) -> None:
        """Make the short path for rows whose values have the types of `scalars`."""
        self._next_attempt *= 4
        types = [type(value) for value in scalars]
        namespace: dict[str, Any] = _CONSTANTS | {"counter": to.counter, "root": to.root_counter}
        namespace |= {"append": to.intake.append, "queue": to.intake.inline_queue}
        for index, (key, kind) in enumerate(zip(self._given, types, strict=True)):
            namespace[f"key{index}"], namespace[f"type{index}"] = key, kind
        if all(kind.__name__ in _STRUCT_CODES for kind in types):
            is_stream = to.root_counter.iter is not None
            stamps = {STEP: "q", TIME: "d"} | ({ROOT_STEP: "q"} if is_stream else {})
            codes = "".join([*stamps.values(), *[_STRUCT_CODES[kind.__name__] for kind in types]])
            layout, before, after = records.numbers_layout(
                self._channel, (*stamps, *self.keys), codes
            )
            namespace |= {"pack": layout.pack, "before": before, "after": after}
            namespace |= {"size": layout.size, "cursor_step": layout.size + ONE_RECORD}
            packing = _AS_NUMBERS_OF_A_STREAM if is_stream else _AS_NUMBERS
        else:
            namespace |= {"pack": packb, "label": self.label}
            packing = _AS_ROW
        appending = INLINE_APPEND if to.intake.inline_queue else _CALL_APPEND
        # A copy of the code: the interpreter tunes each one to a single namespace.
        self.short_path = FunctionType(
            _compile(len(types), packing, appending).replace(), namespace
        )


@lru_cache(maxsize=128)
def _compile(count: int, packing: str, appending: str) -> CodeType:
    source = _SOURCE.format(
        count=count,
        max_step=MAX_STEP,
        lookups="; ".join(f"value{index} = values[key{index}]" for index in range(count)),
        checks=" and ".join(f"type(value{index}) is type{index}" for index in range(count)),
        packing=packing.format(names=", ".join(f"value{index}" for index in range(count))),
        appending=appending,
    )
    module = compile(source, "<steptally short path>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))
