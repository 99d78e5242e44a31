"""What is worked out once for a set of keys, so that their rows cost as little as possible.

A set that keeps coming back gets a function of its own, which looks up each key, checks that each
value has the type it had before, and packs them all in one call. As with dataclasses, the function
is generated; no key or value is ever part of its source.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from time import time
from types import CodeType, FunctionType
from typing import Any

from ormsgpack import OPT_SERIALIZE_NUMPY, packb

from steptally.channel import records
from steptally.channel.producer import Counter
from steptally.layout import ROOT_STEP, STEP, TIME

# (values, step) -> a record, or None if the values are not like the earlier ones.
Packer = Callable[[dict[str, Any], int], bytes | None]

_REFUSALS = (KeyError, TypeError, struct.error)
_FIRST_PACKER_AT = 4
_MAX_PACKED_KEYS = 512
_INTEGERS = ("int", "int64", "int32", "int16", "int8", "uint32", "uint16", "uint8")
_STRUCT_CODES = {"float": "d", "float64": "d", "float32": "f", "bool": "?"}
_STRUCT_CODES |= dict.fromkeys(_INTEGERS, "q")

_SOURCE = """
def pack_row(values, step):
    if len(values) == {count}:
        try:
            {lookups}
            if {checks}:
                return {packing}
        except refusals:
            pass
"""
_AS_NUMBERS = "pack(start, step, time(), {names}, end)"
_AS_NUMBERS_OF_A_STREAM = "pack(start, step, time(), root.iter, {names}, end)"
_AS_ROW = "pack((({names},), label, step, time(), root.iter), None, with_numpy)"


def no_packer(values: dict[str, Any], step: int) -> None:
    return None


class Shape:
    """Checked keys, as given and as stored."""

    __slots__ = ("_channel", "_given", "_next_packer_at", "_uses", "keys", "label", "packer")

    def __init__(self, channel: int, given: tuple[str, ...], keys: tuple[str, ...]) -> None:
        self.keys = keys
        self.label = records.pack_label(channel, records.ROW, keys)
        self.packer: Packer = no_packer
        self._channel = channel
        self._given = given
        self._uses = 0
        self._next_packer_at = _FIRST_PACKER_AT

    def note_use(self, scalars: tuple[Any, ...], root: Counter) -> None:
        """Note a row that `packer` did not take. Types that keep changing are followed less."""
        self._uses += 1
        if self._uses >= self._next_packer_at and 0 < len(scalars) <= _MAX_PACKED_KEYS:
            self._next_packer_at *= 4
            self.packer = self._make_packer([type(value) for value in scalars], root)

    def _make_packer(self, types: list[type], root: Counter) -> Packer:
        namespace: dict[str, Any] = {"time": time, "root": root, "refusals": _REFUSALS}
        for index, (key, kind) in enumerate(zip(self._given, types, strict=True)):
            namespace[f"key{index}"], namespace[f"type{index}"] = key, kind
        if all(kind.__name__ in _STRUCT_CODES for kind in types):
            is_stream = root.iter is not None
            stamps = {STEP: "q", TIME: "d"} | ({ROOT_STEP: "q"} if is_stream else {})
            codes = "".join([*stamps.values(), *[_STRUCT_CODES[kind.__name__] for kind in types]])
            layout = records.numbers_layout(self._channel, (*stamps, *self.keys), codes)
            namespace |= zip(("pack", "start", "end"), layout, strict=True)
            packing = _AS_NUMBERS_OF_A_STREAM if is_stream else _AS_NUMBERS
        else:
            namespace |= {"pack": packb, "label": self.label, "with_numpy": OPT_SERIALIZE_NUMPY}
            packing = _AS_ROW
        # A copy of the code: the interpreter tunes each one to a single namespace.
        packer: Packer = FunctionType(_compile(len(types), packing).replace(), namespace)
        return packer


@lru_cache(maxsize=128)
def _compile(count: int, packing: str) -> CodeType:
    source = _SOURCE.format(
        count=count,
        lookups="; ".join(f"value{index} = values[key{index}]" for index in range(count)),
        checks=" and ".join(f"type(value{index}) is type{index}" for index in range(count)),
        packing=packing.format(names=", ".join(f"value{index}" for index in range(count))),
    )
    module = compile(source, "<steptally row packer>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))
