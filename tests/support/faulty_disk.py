"""Faults at the system calls of a real writer process, steered through a control file."""

import errno
import json
import os
import signal
import threading
import time
from pathlib import Path

OPERATIONS = ("open", "write", "fsync", "ftruncate", "replace", "link", "mkdir", "unlink")


class FaultyDisk:
    def __init__(self, control):
        self.control = control
        control.mkdir(exist_ok=True)

    def writer_code(self):
        from steptally.storage.client.launch import WRITER_CODE

        return (
            f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import faulty_disk; "
            f"faulty_disk.install({str(self.control)!r}); {WRITER_CODE}"
        )

    def set(self, action, *, path="", operations=OPERATIONS, skip=0, times=None):
        """Let `skip` matching calls pass, then do `action` in `times` of them, by default all.

        The action is "fail", "stall", "slow", "die", "die_with_caller", or "count".
        """
        (self.control / "calls").write_text("")
        rule = {"action": action, "path": path, "operations": operations, "skip": skip}
        (self.control / "next").write_text(json.dumps(rule | {"times": times}))
        (self.control / "next").replace(self.control / "rule")

    def mend(self):
        (self.control / "rule").unlink(missing_ok=True)

    def calls(self):
        """The matching calls since `set`, each as [operation, path, bytes]."""
        return [json.loads(line) for line in (self.control / "calls").read_text().splitlines()]


def install(control):
    from steptally.util import disk

    disk.os = _FaultyOs(Path(control))


def _path_of(operation, target, arguments, options):
    """Of a rename or a link, the new name. A file that has none yet ends in "(deleted)"."""
    if isinstance(target, int):
        return os.readlink(f"/proc/self/fd/{target}")
    name = arguments[0] if operation in ("replace", "link") else target
    directory = options.get("dir_fd") or options.get("dst_dir_fd")
    return os.path.normpath(
        os.path.join(os.readlink(f"/proc/self/fd/{directory}") if directory else "", name)
    )


class _FaultyOs:
    def __init__(self, control):
        self._control = control
        self._lock = threading.Lock()

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in OPERATIONS:
            return real

        def call(target, *arguments, **options):
            path = _path_of(name, target, arguments, options)
            action = self._action(name, str(path), len(arguments[0]) if name == "write" else 0)
            if name == "write" and action in ("fail", "die", "die_with_caller"):
                real(target, arguments[0][: len(arguments[0]) // 2])
            self._act(action)
            return real(target, *arguments, **options)

        return call

    def _rule(self):
        try:
            return json.loads((self._control / "rule").read_text())
        except FileNotFoundError:
            return None

    def _action(self, operation, path, size):
        rule = self._rule()
        if not rule or operation not in rule["operations"] or rule["path"] not in path:
            return None
        with self._lock, (self._control / "calls").open("a+") as calls:
            calls.seek(0)
            index = calls.read().count("\n") - rule["skip"]
            calls.write(json.dumps([operation, path, size]) + "\n")
        is_due = index >= 0 and (rule["times"] is None or index < rule["times"])
        return rule["action"] if is_due else None

    def _act(self, action):
        if action == "fail":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if action == "slow":
            time.sleep(0.1)
        while action == "stall" and self._rule():
            time.sleep(0.01)
        if action == "die_with_caller":
            os.kill(os.getppid(), signal.SIGKILL)
        if action in ("die", "die_with_caller"):
            os.kill(os.getpid(), signal.SIGKILL)
