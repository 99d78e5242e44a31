"""wandb's `Run`, over one storage."""

import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import orjson

from steptally.core.records import Row
from steptally.integrations._copies import SharedByCopies
from steptally.integrations._lease import absolute
from steptally.integrations._lenient import Lenient, as_config
from steptally.integrations.wandb import _server
from steptally.integrations.wandb._config import Config
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._metrics import Metric, Metrics
from steptally.integrations.wandb._places import Place, find_place, generate_id
from steptally.integrations.wandb._settings import Settings
from steptally.integrations.wandb._storage import ALERTS_STREAM, WandbStorage, as_folder_name
from steptally.integrations.wandb._summary import Summary
from steptally.layout import BUILT_IN_SINKS, RESERVED_KEYS
from steptally.storage.values import as_text
from steptally.wandb_record import RECORD


class AlertLevel(StrEnum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


def _recorded(name: str, convert: Callable[[Any], Any] = as_text) -> Any:
    """Return a property that is kept in the run's record."""

    def assign(run: "Run", value: Any) -> None:
        run._note(**{name: None if value is None else convert(value)})  # noqa: SLF001

    return property(lambda run: run._record.get(name), assign)  # noqa: SLF001


def _as_tags(tags: Any) -> tuple[str, ...]:
    return tuple(map(as_text, tags))


class Run(SharedByCopies):
    """Get one from `wandb.init`."""

    name, notes, tags = _recorded("name"), _recorded("notes"), _recorded("tags", _as_tags)
    entity, group, job_type = _recorded("entity"), _recorded("group"), _recorded("job_type")
    url = project_url = sweep_url = sweep_id = None

    def __init__(self, settings: Settings, config: Config) -> None:
        self.settings, self.config, self.project = settings, config, settings.project
        self.disabled, self.offline = settings.mode == "disabled", settings.mode == "offline"
        self._lenient, self._pid = Lenient(), os.getpid()
        self._alerted: dict[str, float] = {}
        self._when_finished: list[Callable[[], None]] = []
        self._is_synced = False
        self._record_lock = threading.Lock()
        self._record: Row = {}

        place = Place(Path(tempfile.gettempdir()), settings.run_id or generate_id(), {})
        if not self.disabled:
            top = absolute(settings.root_dir or "runs")
            place = find_place(top / as_folder_name(self.project), settings)
        self.id, self.dir, self.resumed = place.id, str(place.directory), bool(place.record)
        self._open(place)
        self.start_time, self.starting_step = time.time(), self.step
        self.log = self._history.log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(lambda: self._storage.__exit__(kind, error, traceback))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _server.RUN_CALLS:
            raise AttributeError(f"steptally's wandb.Run has no {name!r}")
        return _server.inert_call(name)

    @property
    def step(self) -> int:
        """The step of the next call to `log`."""
        return self._history.step

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.entity, self.project, self.id)))

    def project_name(self) -> str:
        return str(self.project)

    def get_url(self) -> None:
        return None

    get_project_url = get_sweep_url = get_url

    def define_metric(
        self,
        name: str,
        step_metric: Metric | str | None = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> Metric:
        """Give a key, or those that a trailing `*` matches, an x axis or a kind of summary."""
        metric = self._metrics.define(name, step_metric, step_sync, summary, overwrite)
        self._note(step_metrics={k: m.step_metric for k, m in self._metrics.defined.items()})
        return metric

    def alert(
        self,
        title: str,
        text: str,
        level: str | None = None,
        wait_duration: float | timedelta | None = None,
    ) -> None:
        """Write to stderr and to the stream `_alerts`, unless this title was just written."""
        wait = 60 if wait_duration is None else wait_duration
        wait_s = wait.total_seconds() if isinstance(wait, timedelta) else wait
        title, text, level = as_text(title), as_text(text), as_text(level or "INFO").upper()
        now = time.monotonic()
        if not self.disabled and now >= self._alerted.get(title, now):
            self._alerted[title] = now + wait_s
            line = {"level": level, "title": title, "text": text}
            self._storage.add_line(ALERTS_STREAM, line, self.step)
            print(f"{level}: {title}: {text}", file=sys.stderr)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """Write everything and release the directory. With a code other than 0, it has failed."""
        if exit_code is None:
            self._end(self._storage.close)
        else:
            self.__exit__(SystemExit, SystemExit(exit_code), None)

    def _label(self, **labels: object) -> None:
        """Transformers calls this, for wandb's telemetry."""

    def _sync(self) -> None:
        if not (self._is_synced or self.disabled):
            from steptally.integrations.wandb._sync import Sync

            self._is_synced = True
            self._when_finished.append(Sync(self._storage, self._history, self._lenient).stop)

    def _end(self, close: Callable[[], None]) -> None:
        while self._when_finished:
            self._when_finished.pop()()
        close()

    def _open(self, place: Place) -> None:
        has_past, given = self.resumed or place.first_step is not None, as_config(self.config)
        if not self.resumed:  # First, so that no key can take the file's name.
            self._describe(place)
        self._storage = storage = WandbStorage(
            None if self.disabled else place.directory,
            config=None if has_past else given or None,
            resume=place.first_step,
        ).open()
        earlier_config, last = _read_past(place.directory) if has_past else ({}, {})
        if has_past:
            storage.update_config(given)
        may_change = bool(self.settings.allow_val_change)
        self.config._bind(storage.update_config, earlier_config, may_change=may_change)  # noqa: SLF001
        self._metrics = Metrics(last, storage.values_of)
        self._history = History(storage, self._metrics, self._lenient)
        self.summary = Summary(storage, self._history, self._metrics, self._lenient)
        storage.before_closing(self.summary._store)  # noqa: SLF001
        storage.before_closing(self._history.close)  # The last one given is called first.
        if self.resumed:  # Only now: had the open failed, this would be another process's run.
            self._describe(place)
            for name, axis in self._record.get("step_metrics", {}).items():
                self._metrics.define(name, axis)

    def _describe(self, place: Place) -> None:
        settings = self.settings
        given = {
            "project": self.project,
            "entity": settings.entity,
            "name": settings.run_name,
            "notes": settings.run_notes,
            "tags": settings.run_tags,
            "group": settings.run_group,
            "job_type": settings.run_job_type,
            "auto_resume": settings.resume == "auto" and [socket.gethostname(), settings.run_name],
        }
        name = f"dummy-{self.id}" if self.disabled else self.id
        record = {"id": self.id, "name": name, "started": time.time()} | place.record
        record |= {key: value for key, value in given.items() if value}
        self._note(**record | {"tags": _as_tags(record.get("tags") or ())})

    def _note(self, **changes: Any) -> None:
        with self._record_lock:
            earlier, self._record = self._record, self._record | changes
            if self._record != earlier and not self.disabled:
                draft = Path(self.dir, f".{RECORD}.{os.getpid()}")
                with self._lenient.skipping(RECORD):
                    draft.write_bytes(orjson.dumps(self._record, option=orjson.OPT_INDENT_2))
                    draft.replace(Path(self.dir, RECORD))


def _read_past(directory: Path) -> tuple[Row, Row]:
    """Return the config, and each key's last value. Only media are mappings."""
    from steptally.reading import open_run, read_lined_json

    last: Row = {}
    if (history := directory / BUILT_IN_SINKS["jsonl"]).exists():
        for row in read_lined_json(history):
            last |= row
    values = {k: v for k, v in last.items() if k not in RESERVED_KEYS and type(v) is not dict}
    return open_run(directory).config, values
