"""A root storage and its streams, which share one queue, one checkpoint and one close."""

import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steptally.background import Schedule, done
from steptally.channel.memory import MAX_CHANNELS
from steptally.errors import StorageClosedError
from steptally.layout import HEALTH_STREAM, RESERVED_KEYS
from steptally.paths import check_relative_path
from steptally.sinks.cells import flatten
from steptally.storage.aggregates import Aggregates
from steptally.storage.console import Console
from steptally.storage.intake import Intake
from steptally.storage.marks import Mark, make_mark
from steptally.storage.monitor import Monitor
from steptally.storage.session import Session, Stats
from steptally.storage.settings import PickledSink, Settings

if TYPE_CHECKING:
    from steptally.storage.event_storage import EventStorage

_CONFIG_NAME = re.compile(r"config(\.\d+)?\.json")

Snapshot = tuple[dict[str, int], dict[str, dict[str, float]]]


class Family:
    def __init__(self, root: "EventStorage", settings: Settings, directory: Path | None) -> None:
        """Open the run. It blocks."""
        self.root = root
        self.settings = settings
        self.streams: dict[str, EventStorage] = {}
        self.guard = threading.RLock()
        self.session = None if directory is None else Session(settings, directory.absolute())
        self.intake: Intake = (
            self.session.intake if self.session else Intake(settings.max_pending_bytes)
        )
        self._members: list[EventStorage] = []
        self._files: set[tuple[str, str]] = set()
        self._monitor: Monitor | None = None

        found: dict[str, Any] = self.session.open() if self.session else {}
        self._run_id: str | None = found.get("id")
        self._taken_names = set(found.get("taken_names", ()))
        self._totals: dict[str, dict[str, float]] = found.get("totals", {})
        highest_steps = found.get("highest_steps", {}).items()
        self._counters = {name: step + 1 for name, step in highest_steps if step is not None}
        if mark := settings.mark:
            self._counters, self._totals = {"": mark["iter"], **mark["streams"]}, mark["totals"]
        for first_step in (settings.resume_step, settings.start_iter):
            if first_step is not None:
                self._counters[""] = first_step

    def enrol(self, storage: "EventStorage", name: str, sinks: tuple[PickledSink, ...]) -> None:
        """Give a storage its channel, in the directory `name`, and its counter."""
        with self.guard:
            self.intake.check_open()
            files = {(name, sink.name) for sink in sinks}
            if shared := files & self._files:
                raise ValueError(f"{'/'.join(min(shared))} is already written by another sink")
            if len(self._members) >= MAX_CHANNELS:
                raise ValueError(f"a run has at most {MAX_CHANNELS - 1:,} streams")
            if self.session and self._members:
                self.session.declare(name, sinks)
            storage._name, storage._sinks = name, sinks
            storage._channel = len(self._members)
            storage._counter.iter = self._counters.get(name, 0)
            storage._aggregates = Aggregates(self._totals.get(name, {}))
            storage._family = self
            storage._attach(self.intake)
            self._members.append(storage)
            self._files |= files

    def check_subdirectory(self, parent: str, name: str, what: str) -> str:
        """Return `name` below `parent`, if a directory can be made there."""
        parts = [*filter(None, parent.split("/")), *check_relative_path(name, what).split("/")]
        for depth, part in enumerate(parts):
            if ("/".join(parts[:depth]), part) in self._files or (
                not depth and (part in self._taken_names or _CONFIG_NAME.fullmatch(part))
            ):
                raise ValueError(f"{what} {name!r} is taken: {part!r} is a file, or another run")
        return check_relative_path("/".join(parts), what)

    def start_helpers(self, loop: Schedule | None) -> None:
        settings = self.settings
        if self.session and settings.monitor:
            health = self.root.stream(HEALTH_STREAM)
            self._monitor = Monitor(
                loop, settings.flush_period, lambda lag_s: self._report_health(health, lag_s)
            )
        if self.session and settings.console:
            keys = None if settings.console is True else settings.console
            self.session.on_finished = Console(
                lambda: self.root.iter,
                self._latest,
                keys,
                settings.total_steps,
                settings.flush_period,
            ).finish

    def stats(self) -> Stats:
        return self.session.stats() if self.session else Stats(self.intake.accepted, 0, 0, 0)

    def start_checkpoint(self) -> tuple[Snapshot, Future[Any]]:
        """The future gives the mark's files, or None if the attempt must be repeated."""
        self.intake.check_open()
        return (
            self.session.checkpoint(self._snapshot)
            if self.session
            else (self._snapshot(), done({}))
        )

    def mark(self, snapshot: Snapshot, files: dict[str, list[int]]) -> Mark:
        return make_mark(self._run_id, *snapshot, files)

    def close(self, reason: str) -> Future[Any]:
        if self._monitor:
            self._monitor.stop()
        try:
            for member in self._members:
                member._write_pending(policy="past_cap")
        finally:
            self.refuse(reason)
            closing = self.session.close(self._snapshot()[1]) if self.session else done(None)
        return closing

    def refuse(self, reason: str) -> None:
        self.intake.refuse(reason)
        for member in self._members:
            member._forget_short_paths()

    def _snapshot(self) -> Snapshot:
        named: Iterable[tuple[str, EventStorage]] = [("", self.root), *list(self.streams.items())]
        counters = self._counters | {name: storage.iter for name, storage in named}
        totals = self._totals | {name: dict(storage._aggregates.totals) for name, storage in named}
        return counters, totals

    def _report_health(self, health: "EventStorage", lag_s: float | None) -> None:
        stats = self.stats()
        row = {
            **({} if lag_s is None else {"loop_lag_s": lag_s}),
            "pending_rows": stats.accepted - stats.written,
            "pending_bytes": stats.pending_bytes,
            "dropped": stats.dropped,
        }
        with suppress(StorageClosedError):
            health._write_pending(row, advance=1, policy="skip")

    def _latest(self) -> dict[str, Any]:
        """Return each key's latest value: the writer's word, and the newest row on top of it."""
        assert self.session
        latest = dict(self.session.latest)
        values = latest.pop("", {}) | flatten(self.root._last_row(max_bytes=1 << 16) or {})
        for name, of_stream in latest.items():
            values |= {f"{name}/{k}": v for k, v in of_stream.items() if k not in RESERVED_KEYS}
        return {key: value for key, value in values.items() if key not in RESERVED_KEYS}
