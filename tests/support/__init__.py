"""What the tests share. This module reads runs with other people's readers, and runs programs."""

import csv
import io
import json
import os
import re
import struct
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TESTS = Path(__file__).parents[1]
PATIENCE_S = 60

csv.field_size_limit(1 << 30)


class Tensor:
    """The part of torch's interface that duck typing relies on."""

    def __init__(self, values):
        self.values = np.asarray(values)
        self.shape = self.values.shape

    def numel(self):
        return self.values.size

    def item(self):
        return self.values.item()

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.values


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def read_if_there(path):
    """A stream's files are made with its first row."""
    return path.read_bytes() if path.exists() else b""


def json_rows(directory, name="history.json"):
    data = read_if_there(directory / name)
    *lines, rest = (zstd.decompress(data) if data and name.endswith(".zst") else data).split(b"\n")
    assert rest == b""
    return [json.loads(line, parse_constant=refuse_constant) for line in lines]


def logged(directory):
    """The rows without their times."""
    return [{k: v for k, v in row.items() if k != "_time"} for row in json_rows(directory)]


def csv_rows(directory, name="progress.csv", **dialect):
    file = io.StringIO(read_if_there(directory / name).decode(), newline="")
    header, *rows = list(csv.reader(file, strict=True, **dialect)) or [[]]
    assert len(set(header)) == len(header)
    return [dict(zip(header, row, strict=True)) for row in rows]


def payloads(path):
    data, offset = path.read_bytes(), 0
    while offset + 12 <= len(data):
        end = offset + 16 + struct.unpack_from("<Q", data, offset)[0]
        if end > len(data):
            return
        yield data[offset + 12 : end - 4]
        offset = end


def events(directory):
    # Not at the top: a writer imports this package for the sinks in `user_sinks`.
    from tensorboard.compat.proto.event_pb2 import Event

    files = sorted(directory.glob("*tfevents*"))
    return [Event.FromString(payload) for path in files for payload in payloads(path)]


def series_by_format(directory, key):
    def lookup(row):
        for part in [key] if key in row else key.split("/"):
            row = row.get(part) if isinstance(row, dict) else None
        return row

    return {
        "jsonl": [(r["iter"], lookup(r)) for r in json_rows(directory) if lookup(r) is not None],
        "csv": [(int(r["iter"]), float(r[key])) for r in csv_rows(directory) if r.get(key)],
        "events": [
            (event.step, value.simple_value)
            for event in events(directory)
            for value in event.summary.value
            if value.tag == key
        ],
    }


def series(directory, key):
    """The points of a key, on which all three formats must agree. Values must fit a float32."""
    found = series_by_format(directory, key)
    assert found["jsonl"] == found["csv"] == found["events"]
    return found["jsonl"]


def timeless_files(directory):
    """Each format's bytes and each image's, without the times, or the checksums made of them."""
    texts = [(directory / name).read_bytes() for name in ("history.json", "progress.csv")]
    texts = [re.sub(rb"\b[12]\d{9}\.\d+|_[0-9a-f]{8}\.png", b"", text) for text in texts]
    (event_file,) = directory.glob("*tfevents*")
    images = sorted(path.read_bytes() for path in directory.rglob("*.png"))
    return texts, [payload[9:] for payload in payloads(event_file)], images


def counting(count):
    return [(step, step) for step in range(count)]


def contents(directory):
    paths = sorted(directory.rglob("*"))
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def descendants(role, pid=None):
    """The writer or worker processes below a process."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if f"# steptally {role}" in " ".join(child.cmdline()):
                    found.append(child)
    return found


def writer_of(pid=None):
    def direct_child():
        with suppress(psutil.Error):
            return next(
                (w for w in descendants("writer", pid) if w.ppid() == (pid or os.getpid())), None
            )

    return wait_until(direct_child)


@contextmanager
def writer_paused(pid=None):
    """Hold a live run's files still: a temporary one that vanishes fails a copy or a removal."""
    (writer := writer_of(pid)).suspend()
    try:
        wait_until(lambda: writer.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        writer.resume()


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    wait_until(lambda: has_ended(process))


def without_kill_alerts(printed):
    """A program's output and stderr, less the lines in which a writer says that it was killed."""
    out, err = printed
    return out, re.sub(r"steptally: error: .*: The run was killed: .*\n", "", err)


class Script:
    def __init__(self, path, code, *arguments, env=None, prefix=(), **options):
        path.write_text(textwrap.dedent(code))
        self.process = subprocess.Popen(
            [*prefix, sys.executable, str(path), *map(str, arguments)],
            cwd=path.parent,
            env={**os.environ, "PYTHONPATH": str(TESTS), **(env or {})},
            text=True,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options,
        )
        self.pid = self.process.pid

    def read_line(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def tell(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self, status=0):
        """Wait for the program, and return its stdout and stderr."""
        out, err = self.process.communicate(timeout=2 * PATIENCE_S)
        assert status is None or self.process.returncode == status, err
        return out, err

    def end(self):
        if self.process.poll() is None:
            os.killpg(self.pid, 9)
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            if pipe:
                pipe.close()
