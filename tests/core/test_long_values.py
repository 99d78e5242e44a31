"""Long text, which the C takes a stretch at a time, against orjson and Python."""

import itertools
import random
import socket
import sys

import numpy as np
import orjson
import pytest

from steptally import EventStorage, open_run
from steptally.core import records, twin

from support import descendants, wait_until
from support.cores import CORES, compiled, needs_compiled, open_streams

ODD = '\0\x1f"\\\n\x7f\x80é\xff\u0100\u07ff\u0800\u8000答\ud7ff\ue000\uffff\U00010000\U0010ffff'


def random_text(chance):
    size = chance.choice([0, 15, 16, 17, 255, 256, 257, 4095, 4097, chance.randrange(9000)])
    odd, share = chance.sample(ODD, chance.randint(1, 4)), chance.choice([0, 0.01, 0.3, 1])
    return "".join(chance.choice(odd) if chance.random() < share else "a" for _ in range(size))


@needs_compiled
def test_text_has_the_bytes_that_orjson_gives_it(monkeypatch):
    chance = random.Random(0)
    texts = [random_text(chance) for _ in range(600)]
    texts += ["a" * at + odd + "b" * (279 - at) for odd in ODD for at in range(240, 280)]
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    for start in range(0, len(texts), 400):  # Enough at once to be written without the GIL.
        for text in texts[start : start + 400]:
            stream.appender.log({"t": text})
        (rows,) = compiled.split(queue.take())
        written = [line.partition(b'"t":')[2][:-1] for line in rows.jsonl(None).split(b"\n")[:-1]]
        assert written == list(map(orjson.dumps, texts[start : start + 400]))


@needs_compiled
def test_every_character_survives_in_a_long_text(monkeypatch):
    characters = "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))
    queue, (stream, _) = open_streams(compiled, monkeypatch)
    for start in range(0, len(characters), 4000):
        text = characters[start : start + 4000]
        stream.appender.log({"t": text})
        assert compiled.split(queue.take())[0].rows()[0]["t"] == text


@needs_compiled
@pytest.mark.parametrize("filler", "aя答😀")
def test_a_surrogate_anywhere_in_a_long_text_is_treated_as_the_twin_does(filler, monkeypatch):
    def outcome(core, text):
        stream = open_streams(core, monkeypatch)[1][0]
        try:
            stream.appender.log({"t": text})
        except ValueError as error:
            return repr(error)
        return stream.last_row()["t"]

    for at, surrogate in itertools.product(range(260, 300), "\ud800\udfff"):
        text = filler * at + surrogate + filler * (299 - at)
        assert outcome(compiled, text) == outcome(twin, text)


@needs_compiled
def test_a_long_text_does_not_grow_by_being_logged(monkeypatch):
    text = "é" + "a" * 1000
    size = sys.getsizeof(text)
    open_streams(compiled, monkeypatch)[1][0].appender.log({"t": text})
    assert sys.getsizeof(text) == size


@needs_compiled
def test_long_texts_keep_their_places_among_other_values(monkeypatch):
    def text():
        size = chance.choice([0, 3, 1023, 1024, 1025, 3000])
        return chance.randbytes(size).hex()[:size] + chance.choice(["", "", "é"])

    def by_puts(row):
        for key, value in row.items():
            appender.put(key, value)
        appender.step()

    def beside_a_put(row):
        appender.put("first", row.pop("first"))
        appender.log(row)

    chance, (queue, (stream, _)) = random.Random(0), open_streams(compiled, monkeypatch)
    appender = stream.appender
    for write in [appender.log, by_puts, beside_a_put] * 40:
        row = {"first": text(), "n": 1.5, "turns": [text(), {"a": text()}, text()], "last": text()}
        expected = orjson.loads(orjson.dumps(row))
        write(row)
        row.clear()  # Its strings must not be needed any longer.
        assert stream.last_row().items() >= expected.items()
        assert compiled.split(queue.take())[0].rows()[0].items() >= expected.items()


@needs_compiled
def test_a_long_text_is_kept_only_while_it_is_in_the_last_row(monkeypatch):
    text, appender = "a".ljust(5000), open_streams(compiled, monkeypatch)[1][0].appender
    references = sys.getrefcount(text)
    for_python = np.ones(3, ">f8")
    for next_value in (1, np.ones(3), for_python):
        appender.log({"t": text})
        assert sys.getrefcount(text) == references + 1
        appender.log({"n": next_value})
        assert sys.getrefcount(text) == references
    appender.log({"t": text, "n": for_python})
    assert sys.getrefcount(text) == references
    appender.put("t", [text])
    assert sys.getrefcount(text) == references


@needs_compiled
def test_the_writer_refuses_just_what_is_not_utf8():
    edges = b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5\xf8"
    odds = enumerate(itertools.product(edges, edges, b"a\x80\xc2", b"a\xbf"))
    for (number, odd), period, after in itertools.product(odds, (35, 139), (0, 20, 40, 60, 80)):
        text = b"a" * (number % period) + bytes(odd)[: 4 - number % 3] + b"a" * after
        body = b"\x81\xa1t\xd9" + bytes([len(text)]) + text
        head = records.HEAD.pack(records.HEAD.size + len(body), len(body), 1, 0, 0, 0, 0, 1.5, 0)
        if text.decode(errors="ignore").encode() == text:
            assert compiled.split(head + body)[0].rows()[0]["t"] == text.decode()
        else:
            with pytest.raises(ValueError, match="damaged"):
                compiled.split(head + body)


def test_a_backlog_of_rollouts_arrives_whole_and_in_order(run):
    draw, chance = np.random.default_rng(0), random.Random(0)
    text = "".join(random_text(chance) for _ in range(60))
    rows = [{"text": text[number:]} for number in range(80)]
    rows += [{"states": draw.standard_normal((500, 40), "f4"), "n": n} for n in range(40)]
    with EventStorage(run) as storage:
        stream = storage.stream("rollouts", sinks=["jsonl"])
        for row in rows:
            stream.log(row)
    for logged, read in zip(rows, open_run(run).stream("rollouts").rows(), strict=True):
        for key, value in logged.items():
            assert np.array_equal(np.float32(read[key]) if key == "states" else read[key], value)


def test_arrays_that_need_python_still_reach_the_pool(run, own_writer):
    with EventStorage(run, workers=1) as storage:
        storage.stream("side", sinks=["jsonl"]).log({"n": 1})
        for _ in range(40):
            storage.log({"mask": np.zeros(70_000, ">i2")})
        storage.flush_history()
        assert wait_until(lambda: descendants("worker"))


@pytest.mark.parametrize("core", CORES)
def test_a_larger_batch_has_no_more_narrow_rows(core):
    head = records.HEAD.pack(records.HEAD.size + 1, 1, 1, 0, records.ROW, False, 0, 1.5, 0)
    assert core.measure((head + b"\x80") * 20_000, 2 << 20)[1] == 4096


@pytest.mark.parametrize("core", CORES)
def test_nothing_is_sent_on_a_closed_socket(core):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert core.try_send(ours, b"wake", 0) and theirs.recv(9) == b"wake"
    assert not core.try_send(ours, b"wake", 0)
