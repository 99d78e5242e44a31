"""CSV rows whose keys wait in `_extra`, for the C that gives them columns."""

import json
from io import BytesIO

from steptally.formats.csv.syntax import Header
from steptally.sinks import Csv

from support.cores import compiled

CLOSED = Header(("iter", "_time", "text", "_extra"), b"\r\n")

_KEYS = [*"abcdefg" * 6, "é", "n/x", "null", 'q"', "b\\", "{", ",", "text"]
_ODD_VALUES = [None, True, float("nan"), 'x,"{""a"":1}"\r\n', "}", [1], {}]


def rows(chance, count):
    def value():
        numbers = [chance.random(), -1e-7 * chance.random(), 1e300, 0, -(2**63), 2**64 - 1]
        return chance.choice(_ODD_VALUES if chance.random() < 0.02 else numbers)

    def row(step):
        made = {key: value() for key in chance.sample(_KEYS, chance.randrange(6))}
        nested = {"n": {"x": value()}} if chance.random() < 0.1 else {}
        return {"iter": step, "_time": 1.5, **made, **nested}

    return [row(step) for step in range(count)]


def check_block(block):
    """Whatever the bytes are, the rows that the C takes have the values that Python finds."""
    syntax = Csv().csv_syntax
    size, keys = compiled.csv_held_keys(b",", block)
    places = {key: place for place, key in enumerate(keys)}
    taken, widened = compiled.csv_widened(b",", len(keys), places, block)
    assert taken == size, block
    before, after = (syntax.records(BytesIO(lines)) for lines in (block[:size], widened))
    for old, new in zip(before, after, strict=True):
        cells, last = syntax.split_off_last(old.removesuffix(b"\n").removesuffix(b"\r"))
        text = last[1:-1].replace(b'""', b'"') or b"{}"
        values = json.loads(text, parse_float=str, parse_int=str)
        added = "".join("," + values.get(key, "") for key in keys).encode()
        assert new in (cells + added + b"\n", cells + added + b"\r\n"), block
    size, padded = compiled.csv_widened(b",", 2, None, block)
    assert padded == syntax.padded(block[:size], 2), block
