"""A program in a real pseudo-terminal, whose screen pyte keeps."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import pyte

from support import PATIENCE_S


class Terminal:
    def __init__(self, *arguments, cwd, columns=100, lines=30):
        self.screen = pyte.Screen(columns, lines)
        self.output = b""
        self._stream = pyte.ByteStream(self.screen)
        self._master, slave = os.openpty()
        self._set_size(columns, lines)
        ignored = ("COLUMNS", "LINES", "NO_COLOR")
        environment = {name: value for name, value in os.environ.items() if name not in ignored}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "steptally", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            cwd=cwd,
            env=environment | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
            start_new_session=True,
        )
        os.close(slave)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while self._read() or not condition(self.text):
            assert time.monotonic() < deadline, self.text

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        self._set_size(columns, lines)

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        self.wait_for(lambda _: self.process.poll() is not None)
        self._read()
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def _set_size(self, columns, lines):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def _read(self):
        try:
            is_ready = select.select([self._master], [], [], 0.05)[0]
            data = os.read(self._master, 1 << 16) if is_ready else b""
        except OSError:  # The program has ended.
            data = b""
        self.output += data
        self._stream.feed(data)
        return data
