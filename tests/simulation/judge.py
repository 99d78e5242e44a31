"""What the files must hold, by docs/reference/guarantees.md. No code of steptally's reads them.

Rows are numbered in the order they are logged, and a row's `_time` is its number.
"""

import csv
import io
import json
import struct
from collections import defaultdict
from contextlib import suppress

from fastcrc import crc32

from support import zstd

STREAMS = ("", "side", "deep/down")
FORMATS = ("history.json", "history.json.zst", "progress.csv", "events")


def read_json(data):
    *lines, rest = data.split(b"\n")
    return [json.loads(line) for line in lines], rest


def read_zstd(data):
    rows = []
    with suppress(zstd.ZstdError):
        while data:
            text = (decoder := zstd.ZstdDecompressor()).decompress(data)
            if not decoder.eof:
                break
            found, rest = read_json(text)
            assert not rest, "a frame ends within a line"
            rows, data = rows + found, decoder.unused_data
    return rows, data


def read_csv(data):
    whole = data[: data.rfind(b"\r\n") + 2] if b"\r\n" in data else b""
    header, *lines = list(csv.reader(io.StringIO(whole.decode(), newline=""), strict=True)) or [[]]
    assert len(set(header)) == len(header)
    rows = []
    for line in lines:
        row = {key: cell for key, cell in zip(header, line, strict=True) if cell}
        rows.append(row | json.loads(row.pop("_extra", "{}")))
    return rows, data[len(whole) :]


def read_events(data):
    """Like TensorBoard, it stops at a damaged record."""
    rows, offset = [], 0
    while offset + 16 <= len(data):
        end = offset + 16 + struct.unpack_from("<Q", data, offset)[0]
        payload = data[offset + 12 : end - 4]
        crc = crc32.iscsi(payload)
        if data[end - 4 : end] != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
            break
        if (time := struct.unpack_from("<d", payload, 1)[0] if payload else 1e9) < 1e9:
            rows.append({"_time": time})
        offset = end
    return rows, b""


def files_of(directory, kind):
    entries = directory.entries if directory else {}
    names = [name for name in sorted(entries) if name == kind or kind == "events" == name[:6]]
    return [entries[name] for name in names]


def read(directory, kind, *, may_be_torn=False):
    rows = []
    for node in files_of(directory, kind):
        reader = (read_json, read_zstd, read_csv, read_events)[FORMATS.index(kind)]
        found, rest = reader(bytes(node.data))
        assert may_be_torn or not rest, f"{kind} ends in a torn row: {rest}"
        rows += found
    return {"rows": rows, "numbers": [int(float(row["_time"])) for row in rows]}


def snapshot(node):
    return {name: snapshot(child) for name, child in node.entries.items()}, bytes(node.data)


class Judge:
    def __init__(self, system):
        self.count = self.flushed = self.durable = 0
        self.rows = {}  # Of each number that may be in the files: its stream, step and values.
        self.owed = defaultdict(set)  # For each stream and format, once the rows are flushed.
        self.owed_images = set()
        self.may_repeat = set()
        self.strangers = []
        self._system = system

    def log(self, stream, root_step, values):
        """Return the row's number. With no `values`, it is an image."""
        self.count += 1
        self.rows[self.count] = stream, root_step, values
        for kind in FORMATS:
            self.owed[stream, kind].add(self.count)
        if values is None:
            self.owed_images.add(self.count)
        return self.count

    def excuse_after(self, number):
        for owed in (*self.owed.values(), self.owed_images):
            owed -= {later for later in owed if later > number}

    def abandon(self, numbers):
        for owed in (*self.owed.values(), self.owed_images):
            owed -= numbers
        self.rows = {number: row for number, row in self.rows.items() if number not in numbers}

    def numbers_in(self, home, stream, kind):
        return read(self._system.find(f"{home}/{stream}"), kind, may_be_torn=True)["numbers"]

    def check(self, home, *, is_settled):
        """Every row so far must be there. A run that `is_settled` has no write under way."""
        for stream in STREAMS:
            directory = self._system.find(f"{home}/{stream}")
            if any(directory is node for node, _ in self.strangers):
                directory = None
            for kind in FORMATS:
                found, where = read(directory, kind, may_be_torn=not is_settled), (stream, kind)
                numbers = found["numbers"]
                assert not (lost := self.owed[where] - set(numbers)), f"{where} lost {sorted(lost)}"
                once = [number for number in numbers if number not in self.may_repeat]
                assert once == sorted(set(once)), f"{where} is out of order or doubled: {numbers}"
                for number, row in zip(numbers, found["rows"], strict=True):
                    assert self.rows.get(number, "?")[0] == stream, f"{where} has {number}"
                    if kind != "events":
                        self._check_row(directory, number, row)
        self.check_strangers()

    def check_ending(self, home, attempt, status):
        """Whatever came before, an end that nothing harmed is recorded, unless the run is gone."""
        if self._system.find(f"{home}/.steptally/run.json") and self._system.find(
            f"{home}/history.json"
        ):
            last = json.loads(
                self._system.find(f"{home}/.steptally/attempts.jsonl").data.splitlines()[-1]
            )
            assert (last["id"], last["status"]) == (attempt, status)

    def check_strangers(self):
        for node, before in self.strangers:
            assert snapshot(node) == before, "another run has been changed"

    def keep_what_is_there(self, home):
        """What has outlived a crash must stay."""
        for stream in STREAMS:
            for kind in FORMATS:
                self.owed[stream, kind] |= set(self.numbers_in(home, stream, kind))

    def _check_row(self, directory, number, row):
        values = self.rows[number][2]
        if values is not None:
            found = {
                key: str(value) for key, value in row.items() if key[0] != "_" and key != "iter"
            }
            assert found == {key: str(value) for key, value in values.items()}, f"{number}: {row}"
        elif number in self.owed_images:
            folder, name = row["image"].split("/")
            image = directory.entries[folder].entries.get(name)
            assert image and image.data.endswith(b"IEND\xaeB`\x82"), f"{number} lost its image"
