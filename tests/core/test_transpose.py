"""Reading columns in C gives what the general parser gives, from sound files and damaged ones."""

import math
import random
import struct
import warnings

import orjson
import pytest

from steptally import EventStorage, core, open_run
from steptally.core import twin
from steptally.formats import text
from steptally.formats.jsonl.parser import transpose

from support.cores import compiled, needs_compiled

pytestmark = needs_compiled

VALUES = [
    *[math.nan, math.inf, -math.inf, -0.0, None, True, 0, -(2**63), 2**63, 2**53 + 1, 5e-324],
    *["", 'é"\\\n\u2028', {}, [], [1.5, {"a": [None]}], [math.nan], {"x": 1}, {"x": math.nan}],
]
KEYS = ["a", "b", "c", "c/x", 'é"', "_n"]
DAMAGE = [
    b"",
    b" ",
    b"\0",
    b"\xff",
    b"\r",
    b"\n",
    b"\\",
    b"\\u00",
    b"e",
    b"0",
    b"NaN",
    *[bytes([c]) for c in b'{}[]",:.-'],
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 400)
    monkeypatch.setattr(core, "transpose", compiled.transpose)


def floats_of(lines, key):
    return memoryview(transpose(lines, None).columns[key].values).cast("d").tolist()


def all_that_is_read(path):
    def attempt(read):
        try:
            return repr(read())
        except KeyError as error:
            return repr(error)

    run = open_run(path)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = [attempt(lambda key=key: run.series(key)) for key in [*KEYS, "_time"]]
        for options in ({}, {"merge": False}, {"columns": ["a", "c/x"]}):
            found.append(attempt(lambda o=options: run.to_polars(**o).to_dict(as_series=False)))
            found.append(attempt(lambda o=options: run.to_pandas(**o).to_dict("list")))
    return found, [str(warning.message) for warning in warned]


@pytest.mark.parametrize("seed", range(12))
def test_any_file_reads_as_without_it(run, monkeypatch, seed):
    chance = random.Random(seed)
    for shard in [None, 1, 0][: 1 + 2 * (seed % 3 == 0)]:
        with EventStorage(run, sinks=["jsonl"], shard=shard) as storage:
            for step in range(200):
                row = {
                    key: chance.choice(VALUES) if chance.random() < seed / 20 else chance.random()
                    for key in chance.sample(KEYS, chance.randrange(4))
                }
                storage.log(row, step - chance.randrange(1 + seed % 4))
    data = bytearray((run / "history.json").read_bytes())
    for _ in range(40 * (seed % 2)):
        at = chance.randrange(500, len(data))
        data[at : at + chance.randrange(2)] = chance.choice(DAMAGE)
    (run / "history.json").write_bytes(data)
    taken = []
    monkeypatch.setattr(
        core, "transpose", lambda *a: taken.append(compiled.transpose(*a)) or taken[-1]
    )
    found = all_that_is_read(run)
    assert any(taken)
    monkeypatch.setattr(core, "transpose", twin.transpose)
    assert found == all_that_is_read(run)


def test_it_vouches_for_no_line_that_is_not_json():
    chance, taken = random.Random(0), 0
    line = b'{"iter":1,"_time":-1.5e-3,"a":{"b":[true,{"c":"\\u00e9"}],"d":null},'
    line += b'"_nonfinite":{"a/d":"inf"}}\n'
    assert floats_of(line, "a/d") == [math.inf]
    for _ in range(30_000):
        data = bytearray(line * 2)
        for _ in range(chance.randrange(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randrange(3)] = chance.choice(DAMAGE)
        if block := transpose(bytes(data), chance.choice([None, frozenset("z")])):
            times = [orjson.loads(each)["_time"] for each in data.splitlines()]
            assert memoryview(block.columns["_time"].values).cast("d").tolist() == times
            taken += 1
    assert taken > 500
    assert transpose(b'{"a":' * 100_000 + b"\n", None) is None
    assert transpose(b'{"a":' + b"[" * 100_000 + b"\n", None) is None


def test_every_float_is_rounded_correctly():
    chance = random.Random(0)
    texts = [repr(struct.unpack("d", chance.randbytes(8))[0]) for _ in range(5000)]
    texts = [each for each in texts if each not in ("nan", "inf", "-inf")]
    for _ in range(50_000):
        digits = str(chance.randrange(10 ** chance.randrange(1, 22)))
        texts.append(f"{digits}e{chance.randrange(-32, 4)}")
        texts.append(f"-0.{'0' * chance.randrange(9)}{digits}")
        texts.append(f"{(2**53 + chance.randrange(999)) // 2}.5")  # Halfway between two floats.
    block = "".join(f'{{"iter":0,"_time":{each}}}\n' for each in texts).encode()
    found = floats_of(block, "_time")
    assert list(map(float.hex, found)) == [float(each).hex() for each in texts]
