"""The progress line."""

import os
import pty
import sys
import threading
from contextlib import suppress

from steptally import EventStorage
from steptally.storage.console import format_line


def test_the_line_has_the_rate_the_time_left_and_harmless_text():
    line = format_line(1200, 10_000, 2.0, {"loss": 0.123456, "a\x1b[2J": "b\n"})
    assert line == r"step 1,200/10,000 | 2 steps/s | 1:13:20 left | loss 0.1235 | a\x1b[2J b\n"


async def test_off_a_terminal_lines_are_plain_few_and_not_from_the_loop(run, monkeypatch):
    class Recorder(list):
        def write(self, text):
            self.append((threading.current_thread(), text))

        def isatty(self):
            return False

        flush = isatty

    monkeypatch.setattr(sys, "stderr", written := Recorder())
    async with EventStorage(
        run, console=["eval/acc", "episodes/r", "loss"], total_steps=10**6
    ) as s:
        s.log({"eval": {"acc": 0.5}})
        s.stream("episodes").log({"r": 7})
        for _ in range(999):
            s.log({"loss": 0.25, "unchosen": 1})
    assert len(written) < 10
    assert all(thread is not threading.current_thread() for thread, _ in written)
    last = written[-1][1]
    assert last.startswith("step 1,000/1,000,000 | ")
    assert last.endswith(" left | eval/acc 0.5 | episodes/r 7 | loss 0.25\n")


def test_on_a_terminal_the_line_is_redrawn(script):
    ours, theirs = pty.openpty()
    code = """
        from steptally import EventStorage
        with EventStorage("run", console=True) as storage:
            storage.log({"loss": 0.5})
    """
    script(code, stderr=theirs).finish()
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(1000):
            shown += data
    assert shown.startswith(b"\rstep ")
    assert shown.endswith(b"loss 0.5\x1b[K\r\n")
