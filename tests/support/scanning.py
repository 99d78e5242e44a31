"""Random log files, and the check that `core/c/scan.c` reads them as the sinks' `scan` does."""

import csv
import io
from array import array
from itertools import islice

from steptally.core import twin
from steptally.formats.events.framing import frame, whole_payloads
from steptally.formats.events.sink import EventSink
from steptally.formats.registry import file_class
from steptally.sinks import Csv, Jsonl, MindSpore, TensorBoard

from support.cores import compiled


class AllQuoted(csv.unix_dialect):
    delimiter, quotechar = ";", "'"


SINKS = [Jsonl(), Csv(), Csv(dialect=AllQuoted), TensorBoard(), MindSpore()]
STEPS = [0, 1, 7, -3, 300, 10**6, 2**63 - 2, 1 - 2**63]
TEXTS = ['a "b",\r\n5,6\n', "';'\n", '"x/total":9,"x/per_second"', "é"]
KEYS = ["loss", "a/total", "a/per_second", 'b"/total', 'b"/per_second', "c/total"]
PIECES = [
    *(bytes([byte]) for byte in b"\n\r\"',;}-.0 _\x00\x10\x12\x15\x28\x2a\x80\xff"),
    *(b"9" * 19, b"\xff" * 9, b"\xc0\x3e", b"\xc2\x3e", b"_hparams_/", b'/total"', b""),
]


def random_file(chance):
    """Return a sink, its file's first record, the rows after that, and whether it is a stream's."""
    sink, in_stream, rows = chance.choice(SINKS), chance.random() < 0.5, []
    for _ in range(chance.randint(2, 6)):
        row = {"iter": chance.choice(STEPS), "_time": 1.5}
        row |= {"_root_iter": chance.choice(STEPS)} if in_stream else {}
        row |= {key: chance.random() for key in KEYS if key == "loss" or chance.random() < 0.6}
        rows.append(row | ({"text": chance.choice(TEXTS)} if chance.random() < 0.4 else {}))
    if isinstance(sink, Csv) and chance.random() < 0.5:  # As in another tool's continued file.
        rows = [dict(reversed(row.items())) for row in rows]
    data = sink.encode(rows)
    first = next(sink.scan(io.BytesIO(data)))
    return sink, data[: first.size], data[first.size :], in_stream


def damage(chance, sink, body):
    def spliced(data):
        at = chance.randrange(len(data) + 1)
        return data[:at] + chance.choice(PIECES) + data[at + chance.choice([0, 1, 2, 10_000]) :]

    if isinstance(sink, EventSink) and chance.random() < 0.7:  # Past the checksums.
        payloads = list(whole_payloads(io.BytesIO(body)))
        at = chance.randrange(len(payloads))
        payloads[at] = spliced(payloads[at])
        return b"".join(map(frame, payloads))
    return spliced(body)


def scanned_by_c(sink, header, body, in_stream):
    name = {Jsonl: "scan_jsonl", Csv: "scan_csv"}.get(type(sink), "scan_events")
    arguments = file_class(sink)(None, sink, None).block_scanner(header, in_stream).args
    return [list(array("q", column)) for column in getattr(compiled, name)(*arguments, body)]


def check_block(sink, header, body, in_stream):
    """Return how many bytes the C took."""
    sizes, steps, root_steps = scanned_by_c(sink, header, body, in_stream)
    spans = list(islice(sink.scan(io.BytesIO(header + body)), 1, 1 + len(sizes)))
    assert sizes == [span.size for span in spans], body
    assert steps == [span.step for span in spans], body
    assert root_steps == [span.root_step for span in spans if in_stream], body
    assert compiled.last_counts(body) == twin.last_counts(body), body
    return sum(sizes)
