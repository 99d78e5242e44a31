"""Damages records at random, and has the C decode and encode them: `make fuzz`.

Each round ends in bytes or in a ValueError. Anything else, or a sanitizer's report, is a failure.
Each also scans a damaged log file, in which the C must find what the sink's own `scan` does.
"""

import random
import struct
import sys
from collections import Counter

import numpy as np
import orjson

from steptally.core import records, twin
from steptally.formats.registry import encoder_for
from steptally.sinks import Csv, Jsonl, TensorBoard
from steptally.storage.values import rows
from steptally.storage.values.log_batch import ColumnRows

from support import random_rows, scanning, widening
from support.cores import NoShortcuts, compiled

SINKS = [Jsonl(), Csv(), TensorBoard()]
TYPE_BYTES = [
    0x81,
    0x8F,
    0x91,
    0x9F,
    0xBF,
    0xC0,
    0xC1,
    0xC7,
    0xC8,
    0xCB,
    0xCF,
    0xD9,
    0xDB,
    0xDD,
    0xDF,
    0xFF,
]


def sound_records():
    chance, queue, found = random.Random(0), random_rows.Queue(twin), []
    queue_of_c = random_rows.Queue(compiled)
    root = twin.Appender(queue.queue, 0, 0, None, NoShortcuts())
    appenders = [root, twin.Appender(queue.queue, 1, 0, root, NoShortcuts())]
    columns = {"f": np.ones(4), "u": np.ones(4, "u8"), "i": [1, 2, 3, 4], "b": np.ones(4, bool)}
    narrow = compiled.Appender(queue_of_c.queue, 0, 0, None, NoShortcuts())
    for code in random_rows.NUMPY:
        narrow.log_batch({code: np.ones(4, code)}, np.arange(4))
        found.append(queue_of_c.take())
    for _ in range(60):
        narrow.log({"a": random_rows.array(chance), "b": [random_rows.array(chance)]})
        found += filter(None, [queue_of_c.take()])
    while len(found) < 360:
        if len(found) % 5:
            row = rows.freeze_row(random_rows.row(chance), "", 1 << 30)
            new = [records.pack(records.ROW, row, None, 1)]
        else:
            new = ColumnRows(columns, chance.choice([None, 3]), "", 1 << 20).pack(0, 4)
        chance.choice(appenders).append(new, None, None, 1.5, False)
        if len(data := queue.take()) < 1000:
            found.append(data)
    return found


def damage(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, how = chance.randrange(len(data)), chance.randrange(7)
        if how == 0:
            data[at] ^= 1 << chance.randrange(8)
        elif how == 1:
            data[at] = chance.choice(TYPE_BYTES)
        elif how == 2:
            data[at : at + 4] = chance.choice([bytes(4), b"\xff" * 4, chance.randbytes(4)])
        elif how == 3:
            data[chance.randrange(16) % len(data)] = chance.randrange(5)
        elif how == 4:
            del data[at + 1 : at + chance.choice([2, 9, 10_000])]
        elif how == 5:
            data[at:at] = chance.choice([b"\x91", b"\x81\xa1k"]) * chance.choice([1, 70, 3000])
        elif len(data) >= records.HEAD.size:  # Sizes that agree again let the damage get further.
            data[:8] = struct.pack("<II", len(data), len(data) - records.HEAD.size)
    return bytes(data)


def decode_and_encode(data):
    assert outcome_of(compiled.measure, data) == outcome_of(twin.measure, data)
    for run in compiled.split(data):
        if not isinstance(run, bytes):
            for line in run.jsonl(lambda row: b"{}\n").splitlines():
                orjson.loads(line)
            for sink in SINKS:
                encoder_for(sink).encode_natively([run], None)
            encoder_for(Csv()).encode_natively([run], widening.CLOSED)
            assert len(run.rows()) == len(run.outlines()) > 0
            assert len(run.first_nonfinite()) <= 1
            finite, others = run.numbers()
            assert {*finite, *(key for key, *_ in others)} <= {*run.flat_keys()}


def outcome_of(measure, data):
    try:
        return measure(data, 1 << 20)
    except ValueError:
        return None


def fuzz(rounds, seed):
    chance, sound, outcomes = random.Random(seed), sound_records(), Counter()
    files = [scanning.random_file(chance) for _ in range(300)]
    held = [Csv().csv_syntax.encode(widening.CLOSED, widening.rows(chance, 3))[0] for _ in files]
    for _ in range(rounds):
        sink, header, body, in_stream = chance.choice(files)
        scanning.check_block(sink, header, scanning.damage(chance, sink, body), in_stream)
        widening.check_block(damage(chance, chance.choice(held)))
        data = damage(chance, b"".join(chance.sample(sound, chance.choice([1, 1, 3]))))
        try:
            decode_and_encode(data)
            outcomes["encoded"] += 1
        except ValueError as error:
            assert "damaged" in str(error), data
            outcomes["refused"] += 1
    return outcomes


if __name__ == "__main__":
    seed = int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 32)
    print(f"SEED={seed}", flush=True)
    print(dict(fuzz(int(sys.argv[1]), seed)))
