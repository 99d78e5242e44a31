"""Prints how much references and memory grow in 300 rounds of every call into the C.

It is a program because the counts are the whole process's: other tests' threads would move them.
"""

import gc
import json
import math
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from steptally.core import records

from support import fuzzing
from support.cores import compiled, open_streams


def measure_growth():
    def exercise(count):
        for _ in range(count):
            for appender.get_prefix in (None, lambda: prefix, lambda: 1 / 0):
                for call in calls:
                    with suppress(TypeError, ValueError, ZeroDivisionError):
                        call()
            appender.get_prefix = None
            appender.step()
            appender.log({"last": 1})
            data = queue.take()
            for bytes_to_read in (data, data[:-1], data[:50] + b"\xc1" + data[51:]):
                with suppress(ValueError):
                    fuzzing.decode_and_encode(bytes_to_read)
            for failing in ("jsonl", "events"):
                with suppress(TypeError, SystemError):
                    getattr(compiled.split(data)[0], failing)(None)
            compiled.Appender(compiled.Queue(None, 1, 1, 1, calls[0]), 0, 0, appender, row)
        compiled.Appender(compiled.Queue(None, 1, 1 << 20, 1, None), 0, 0, None, None).log(filler)
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 names that were looked up.
        return [sys.getrefcount(thing) for thing in watched], tracemalloc.get_traced_memory()[0]

    queue, (stream, _) = open_streams(compiled, pytest.MonkeyPatch())
    appender, prefix, key, text = stream.appender, f"scope{id(queue)}/", f"key{id(queue)}", "=é" * 9
    values = [1234.5, 2**40, text, np.float32(2), math.nan, {key: [text, None]}, np.ones((2, 3)).T]
    row, bad = {f"{key}{n}": value for n, value in enumerate(values[:-1])}, {key: object()}
    column, floats, wide = np.arange(3), np.array([[1e-9, -np.inf]], "f4"), text * 20
    long, listed = key * 100, [values[0]] * 70
    held = f'1,"{{""{key}"":2}}"\n'.encode()
    line = b'{"iter":1,"_time":2,"_root_iter":3,"frames/total":4,"frames/per_second":5}\n'
    values.insert(-1, [long, {key: long}])
    # Takes over the cache of checked keys. That goes by address, which can depend on the length.
    filler = {str(n).ljust(6 + n % 43, "_"): 0 for n in range(20_000)}
    calls = [
        lambda: appender.log(row),
        lambda: appender.log(row, step=values[1]),
        lambda: appender.log(row | bad),
        lambda: appender.log({key: values[-1], "\ud800": 1}),
        lambda: appender.log({key: values[-1]}),
        lambda: appender.log({key: wide}),
        lambda: appender.log({key: long, text: bad}),
        lambda: (appender.log({key: long}), stream.last_row()),
        lambda: compiled.Appender(queue.queue, 0, 0, None, None).log({key: long}),
        lambda: appender.log({key: wide + "\ud800"}),
        lambda: appender.log({key: floats, text: [column, column[::2], listed]}),
        lambda: appender.log({key: floats, f"{key}/0/1": math.nan}),
        lambda: appender.log({key: column, text: column.astype("m8[s]")}),
        lambda: appender.put(key, listed),
        lambda: compiled.widen_singles(floats.tobytes()),
        lambda: (compiled.scan_jsonl(True, line), compiled.scan_events(False, line)),
        lambda: compiled.scan_csv(b",", b'"', 0, 1, True, b"1,2\n"),
        lambda: compiled.last_counts(line),
        lambda: appender.log(),
        *[lambda value=value: appender.put(key, value) for value in [*values[::-1], bad]],
        lambda: appender.log(row),
        lambda: appender.put_all(row),
        lambda: appender.put_all(row | bad),
        lambda: appender.step(),
        *[lambda value=value: appender.observe(key, value) for value in [*values[:5], True]],
        *[lambda weight=weight: appender.observe(key, 1, weight=weight) for weight in values[:5]],
        *[
            lambda weight=weight: appender.observe(key, column, weight)
            for weight in (column, column > 5, -column, column[::2], column[1:], 2, text)
        ],
        lambda: appender.log(row, step=appender.iter),
        lambda: (appender.observe(key, values[0]), appender.observe(key, 1), appender.step()),
        *[lambda: appender.observe(key, floats, floats > 0, std=True, quantiles=[0.5])] * 2,
        lambda: appender.step(),
        lambda: (compiled.fill_buckets(b"", floats), compiled.deviations(floats, 0.5)),
        lambda: compiled.csv_held_keys(b",", held),
        lambda: compiled.csv_widened(b",", 1, {key: 0}, held),
        lambda: appender.log_batch({key: [1.0, 2.0, 3.0]}),
        *[
            lambda steps=steps: appender.log_batch({key: column}, steps)
            for steps in (None, 5, column, text)
        ],
        lambda: appender.log_batch({key: column, text: values[-1]}),
        lambda: appender.append([records.no_record(None, 0), None], None, None, None, False),
        lambda: (stream.last_row(), queue.queue.mark(0)),
    ]
    types = [compiled.Queue, compiled.Appender]
    watched = [
        *values,
        *row,
        *types,
        row,
        column,
        floats,
        listed,
        wide,
        long,
        line,
        bad,
        key,
        prefix,
        stream,
        appender,
        queue.queue,
        calls[0],
    ]
    tracemalloc.start()
    references, memory = exercise(30)
    singletons = [sys.getrefcount(thing) for thing in (None, True, False)]
    references_later, memory_later = exercise(300)
    singletons_later = [sys.getrefcount(thing) for thing in (None, True, False)]
    return {
        "references": np.subtract(references_later, references).tolist(),
        "singletons": np.subtract(singletons_later, singletons).tolist(),
        "bytes": memory_later - memory,
    }


if __name__ == "__main__":
    print(json.dumps(measure_growth()))
