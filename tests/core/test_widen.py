"""The C writes a CSV's `_extra` cells, and gives their keys columns, as Python does."""

import random

import pytest

from steptally.formats.csv import file as csv_file
from steptally.formats.file import Context
from steptally.formats.registry import encoder_for
from steptally.sinks import Csv
from steptally.util.disk import Anchor
from steptally.writer import decoding

from support import widening
from support.cores import CORES, compiled, needs_compiled, open_streams, use_core


@needs_compiled
@pytest.mark.parametrize("dialect", ["excel", "excel-tab"])
def test_extra_cells_are_the_same(dialect, monkeypatch):
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    for row in widening.rows(random.Random(0), 500):
        stream.appender.log({key: row[key] for key in list(row)[2:] if key != "null"})
    stream.appender.log({"null": 1e-7})
    decoded, encoder = decoding.decode(queue.take())[0], encoder_for(Csv(dialect=dialect))
    expected = encoder.encode(decoded.rows, widening.CLOSED)
    assert encoder.encode_natively(decoded.segments, widening.CLOSED) == expected


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dialect", ["excel", "excel-tab"])
def test_held_keys_get_the_columns_that_one_batch_gives(core, dialect, tmp_path, monkeypatch):
    use_core(core, monkeypatch)
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 0)
    sink, rows = Csv(dialect=dialect), widening.rows(random.Random(1), 2000)
    syntax, header = sink.csv_syntax, widening.CLOSED
    (tmp_path / "file").write_bytes(syntax.header_line(header) + syntax.encode(header, rows)[0])
    context = Context(print, int, int, frozenset())
    log = csv_file.CsvFile(Anchor(tmp_path, None).top / "file", sink, context)
    log.begin()
    body, wider = syntax.encode(header._replace(columns=header.columns[:-1]), rows)
    assert b"".join(log.rewritten(None)) == syntax.header_line(wider) + body


@needs_compiled
def test_the_c_takes_rows_of_numbers_itself():
    rows = [{"iter": 0, "text": 'a\n"{', "x": -1e-7, "é": 2}, {"iter": 1}, {"iter": 2, "y": 0.5}]
    block, _ = Csv().csv_syntax.encode(widening.CLOSED, rows)
    assert compiled.csv_held_keys(b",", block + b"3,") == (len(block), dict.fromkeys("xéy"))
    widening.check_block(block)
