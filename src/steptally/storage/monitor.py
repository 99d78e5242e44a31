"""The event loop's lag, measured from a thread so that reports go on while the loop hangs."""

import threading
import time
from collections.abc import Callable

from steptally.background import Schedule
from steptally.storage import rows
from steptally.storage.stats import Stats
from steptally.storage.stream import Stream

_PROBE_PERIOD_S = 0.02


class Monitor:
    """Logs a row each period, with the worst lag in it if there is a loop."""

    def __init__(
        self, schedule: Schedule | None, period_s: float, health: Stream, stats: Callable[[], Stats]
    ) -> None:
        self._schedule = schedule
        self._period_s = period_s
        self._health = health
        self._stats = stats
        self._asked_at: float | None = None
        self._worst_s = 0.0
        self._is_stopped = False
        threading.Thread(target=self._run, name="steptally-monitor", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        report_at = time.monotonic() + self._period_s
        while not self._is_stopped:
            if self._schedule and self._asked_at is None:
                self._probe(self._schedule)
            due = time.monotonic() + min(_PROBE_PERIOD_S, self._period_s)
            time.sleep(min(_PROBE_PERIOD_S, self._period_s))
            now = time.monotonic()
            # Waking late means that something held the GIL, which stops the loop just as well.
            self._worst_s = max(self._worst_s, now - due, now - (self._asked_at or now))
            if now >= report_at and not self._is_stopped:
                worst_s, self._worst_s = self._worst_s, 0.0
                self._report(worst_s)
                report_at = now + self._period_s

    def _report(self, lag_s: float) -> None:
        stats = self._stats()
        row = {
            **({"loop_lag_s": lag_s} if self._schedule else {}),
            "pending_rows": stats.accepted - stats.written,
            "pending_bytes": stats.pending_bytes,
            "dropped": stats.dropped,
        }
        record = rows.pack(row, None, 1, self._health.max_row_bytes)
        self._health.write([record], urgency="optional")

    def _probe(self, schedule: Schedule) -> None:
        asked_at = self._asked_at = time.monotonic()

        def answer() -> None:
            self._worst_s = max(self._worst_s, time.monotonic() - asked_at)
            self._asked_at = None

        try:
            schedule(answer)
        except RuntimeError:  # The loop has ended, and the storage has outlived it.
            self._schedule = None
