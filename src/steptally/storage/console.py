"""The progress line. It has a thread of its own, since a terminal or a pipe can block."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from steptally.formats.spelling import flatten
from steptally.schema.layout import RESERVED_KEYS
from steptally.storage.settings import Settings
from steptally.storage.stream import Stream

_TERMINAL_PERIOD_S = 0.2
_LONGEST_PLAIN_PERIOD_S = 30.0
_RATE_WINDOW_S = 10.0
_DEFAULT_KEYS = 6


class Console:
    """Prints the line. `written` has each stream's latest values, as the writer reports them."""

    def __init__(
        self, root: Stream, written: Mapping[str, dict[str, Any]], settings: Settings
    ) -> None:
        self._root = root
        self._written = written
        self._keys = None if isinstance(settings.console, bool) else settings.console
        self._total_steps = settings.total_steps
        period_s = max(settings.flush_period, _TERMINAL_PERIOD_S)
        self._period_s = min(period_s, _LONGEST_PLAIN_PERIOD_S)
        self._samples = deque([(time.monotonic(), root.appender.iter)])
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="steptally-console", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._stopped.set()
        self._thread.join(1.0)

    def _run(self) -> None:
        stream = sys.stderr
        with suppress(OSError, ValueError, AttributeError):  # No stderr is no reason to stop a run.
            on_terminal = stream.isatty()
            period_s = _TERMINAL_PERIOD_S if on_terminal else self._period_s
            shown, is_last = None, False
            while not is_last:
                is_last = self._stopped.wait(period_s)
                step, values = self._root.appender.iter, self._chosen_values()
                line = format_line(step, self._total_steps, self._rate(step), values)
                if on_terminal:
                    width = os.get_terminal_size(stream.fileno()).columns or 80
                    stream.write(f"\r{line[: width - 1]}\x1b[K" + "\n" * is_last)
                elif shown != (shown := (step, values)):
                    stream.write(line + "\n")
                    period_s = min(2 * period_s, _LONGEST_PLAIN_PERIOD_S)
                stream.flush()

    def _chosen_values(self) -> dict[str, Any]:
        values = _latest_values(self._written, self._root.last_row(max_bytes=1 << 16))
        if self._keys is not None:
            return {key: values[key] for key in self._keys if key in values}
        numbers = [key for key, value in values.items() if isinstance(value, int | float)]
        return {key: values[key] for key in numbers[:_DEFAULT_KEYS]}

    def _rate(self, step: int) -> float:
        now = time.monotonic()
        while len(self._samples) > 1 and now - self._samples[1][0] > _RATE_WINDOW_S:
            self._samples.popleft()
        then, old_step = self._samples[0]
        self._samples.append((now, step))
        return max(step - old_step, 0) / max(now - then, 1e-6)


def _latest_values(
    written: Mapping[str, dict[str, Any]], last_row: dict[str, Any] | None
) -> dict[str, Any]:
    """Return each key's latest value: from the writer's reports, or from the newest row."""
    latest = dict(written)
    values = latest.pop("", {}) | flatten(last_row or {})
    for name, of_stream in latest.items():
        values |= {f"{name}/{k}": v for k, v in of_stream.items() if k not in RESERVED_KEYS}
    return {key: value for key, value in values.items() if key not in RESERVED_KEYS}


def format_line(step: int, total: int | None, rate: float, values: Mapping[str, Any]) -> str:
    parts = [f"step {step:,}" + (f"/{total:,}" if total else "")]
    parts.append(f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s")
    if total and rate and step < total:
        minutes, seconds = divmod(round((total - step) / rate), 60)
        parts.append(f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d} left")
    for key, value in values.items():
        parts.append(f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value!s:.40}")
    # A key or a text must not move the cursor or change the terminal.
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " | ".join(parts))
