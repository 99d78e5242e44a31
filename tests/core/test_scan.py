"""The C finds the same steps and totals in a log as the sinks' own code."""

import random

import pytest

from steptally import core
from steptally.formats.jsonl.file import totals_in
from steptally.sinks import Jsonl

from support import scanning
from support.cores import compiled, needs_compiled


@needs_compiled
def test_the_c_takes_every_whole_row_of_ours_and_no_torn_one():
    chance = random.Random(0)
    for _ in range(150):
        sink, header, body, in_stream = scanning.random_file(chance)
        assert scanning.check_block(sink, header, body, in_stream) == len(body)
        for size in range(0, len(body), 7):
            assert scanning.check_block(sink, header, body[:size], in_stream) <= size


@needs_compiled
def test_in_a_damaged_file_the_c_takes_only_rows_that_the_sink_reads_alike():
    chance, stopped_early = random.Random(1), 0
    for _ in range(3000):
        sink, header, body, in_stream = scanning.random_file(chance)
        body = scanning.damage(chance, sink, body)
        stopped_early += scanning.check_block(sink, header, body, in_stream) < len(body)
    assert 500 < stopped_early < 2500


@pytest.mark.parametrize("of", [pytest.param(compiled, marks=needs_compiled), scanning.twin])
def test_totals_are_each_keys_last_that_count_wrote(of, monkeypatch):
    monkeypatch.setattr(core, "last_counts", of.last_counts)
    rows = [
        {"a/total": 1, "a/per_second": 1.0, 'x"y/b/total': 2.5, 'x"y/b/per_second': 1.0},
        {"c/per_second": 1.0, "c/total": 7},
        {"a/total": 3, "a/per_second": 1.0},
        {"a/total": 99, "d/per_second": 1.0},
        {"a/per_second": 99, "text": '"a/total":9,"a/per_second":9'},
    ]
    assert totals_in(Jsonl().encode(rows)) == {"a": 3, 'x"y/b': 2.5, "c": 7}
