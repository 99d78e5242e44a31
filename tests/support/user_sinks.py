"""Sinks as users write them, in a module that the writer can import."""

import os
import signal
import time

from steptally.sinks import Csv, Jsonl, Sink, Span


class Lines(Sink):
    def header(self):
        return b"step root keys\n"

    def encode(self, rows):
        return "".join(f"{r['iter']} {r.get('_root_iter')} {len(r)}\n" for r in rows).encode()

    @classmethod
    def scan(cls, file):
        for line in file:
            if not line.endswith(b"\n"):
                return
            step, root, _ = line.split()
            yield Span(len(line), *(int(n) if n.isdigit() else None for n in (step, root)))


class Steps(Sink):
    """It has no scan(), and breaks on request."""

    def encode(self, rows):
        for row in rows:
            if row.get("poison") == "raise":
                raise RuntimeError("poisoned row")
            if row.get("poison") == "die":
                os.kill(os.getpid(), signal.SIGKILL)
        return "".join(f"{row['iter']}\n" for row in rows).encode()


class WhoEncodes(Sink):
    """Notes the process and the time of each batch. Uneven work lets batches overtake."""

    def encode(self, rows):
        start = time.monotonic()
        time.sleep(0.01 * (1 + rows[0]["iter"] % 5))
        return f"{os.getpid()} {start} {time.monotonic()} {rows[0]['iter']}\n".encode()


class CallerOnly(Sink):
    """Pickles, but cannot be loaded in another process."""

    def __setstate__(self, state):
        raise ImportError("no module named 'only_in_the_caller'")

    def encode(self, rows):
        return b""


class Hangs(Steps):
    """Its encoder does not return while the file `blocker` exists."""

    def __init__(self, name, blocker):
        super().__init__(name)
        self.blocker = blocker

    def encode(self, rows):
        while os.path.exists(self.blocker):
            time.sleep(0.01)
        return super().encode(rows)


class Rounding(Csv):
    def encode(self, rows):
        return super().encode([{key: round(n, 1) for key, n in row.items()} for row in rows])


class HangsWhenLoaded(Steps):
    """Unpickling it removes the file `trigger`, and then waits while `blocker` exists."""

    def __init__(self, name, trigger, blocker):
        super().__init__(name)
        self.trigger, self.blocker = trigger, blocker

    def __setstate__(self, state):
        vars(self).update(state)
        if self.trigger.exists():
            self.trigger.unlink()
            while self.blocker.exists():
                time.sleep(0.01)


class Shouting(Jsonl):
    def encode(self, rows):
        return super().encode([row | {"text": row["text"].upper()} for row in rows])
