"""wandb's `Run`. Each process that has one writes through a storage of its own."""

import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from enum import StrEnum
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from steptally.errors import ReadError
from steptally.integrations._hosts import SharedByCopies
from steptally.integrations._lenient import as_config
from steptally.integrations._media import put_hparams
from steptally.integrations.wandb._config import Config
from steptally.integrations.wandb._files import FileCalls, link_earlier_files
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._hooks import WatchCalls
from steptally.integrations.wandb._metrics import Metric, Metrics
from steptally.integrations.wandb._setup import (
    RunTarget,
    Settings,
    project_directory,
    update_record,
)
from steptally.integrations.wandb._shard import Shard
from steptally.integrations.wandb._summary import Summary, SummaryState
from steptally.integrations.wandb.errors import REFUSED, needless, refusal
from steptally.schema.alerts import level_named
from steptally.schema.layout import Row
from steptally.schema.wandb_record import FILES, RECORD, read_record
from steptally.storage.hosted import HostedStorage, as_text

_TRAINERS_STEP = "train/global_step"

# The unfinished runs that this process began, inherited or was sent, with the oldest first.
unfinished: dict["Run", History] = {}


class AlertLevel(StrEnum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


def _recorded(name: str, convert: Callable[[Any], Any] = as_text) -> Any:
    """Return a property that is kept in the run's record."""

    def assign(self: "Run", value: Any) -> None:
        self._update_record(**{name: None if value is None else convert(value)})

    def get(self: "Run") -> Any:
        value = self._record.get(name)
        return None if value is None else convert(value)

    return property(get, assign)


def _as_tags(tags: Any) -> tuple[str, ...]:
    return tuple(map(as_text, tags))


class Run(SharedByCopies, FileCalls, WatchCalls):
    """One training's history, config, summary and files. Get one from `wandb.init`."""

    name, notes, tags = _recorded("name"), _recorded("notes"), _recorded("tags", _as_tags)
    entity, group, job_type = _recorded("entity"), _recorded("group"), _recorded("job_type")
    url = project_url = sweep_url = sweep_id = None
    mark_preempting = pin_config_keys = staticmethod(needless)

    def __init__(
        self, settings: Settings, target: RunTarget, entries: Row, sent_at_step: int | None = None
    ) -> None:
        """Open the run with `entries` in its config. One that was sent opens on first use."""
        self.settings = self._settings = settings
        self.project, self.id = settings.project, target.id
        self.disabled, self.offline = target.directory is None, settings.mode == "offline"
        self.resumed, self.start_time, self.starting_step = target.is_known, time.time(), 0
        self.sync_dir = str(target.directory or tempfile.gettempdir())
        self.dir = str(target.directory / FILES) if target.directory else self.sync_dir
        self._record = read_record(target.directory) if target.directory else {}
        self._project = target.directory.parent if target.directory else project_directory(settings)
        self._alerted: dict[str, float] = {}  # When each title may be written again.
        self._hooks, self._patterns, self._copied = {}, {}, {}

        self._shard = Shard(target.directory, settings.sinks or self._record.get("sinks"))
        self._metrics = Metrics(self._record)
        self._history = History(self._shard, self._metrics)
        self._summary = SummaryState(self._history)
        self.log, self.summary = self._history.log, Summary(self._summary)
        self._shard.when_opened.append(self._prepare)
        self._shard.when_finished.append(self.unwatch)
        if sent_at_step is None:
            earlier = self._start(target, as_config(entries))
        else:
            self._history.step, earlier = sent_at_step, self._stored_config()
        may_change = bool(settings.allow_val_change)
        self.config = Config(entries, self._history, earlier, may_change=may_change)
        unfinished[self] = self._history

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(lambda storage: storage.__exit__(kind, error, traceback))

    def __reduce__(self) -> Any:
        return attach, (self._attach_id,)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in REFUSED:
            raise AttributeError(f"steptally's wandb.Run has no {name!r}")
        return refusal(name)

    @property
    def step(self) -> int:
        """The step of the next call to `log`."""
        return self._history.step

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.entity, self.project, self.id)))

    @property
    def config_static(self) -> SimpleNamespace:
        return SimpleNamespace(**self.config.as_dict())

    @property
    def _is_finished(self) -> bool:
        return self._shard.is_finished

    @property
    def _attach_id(self) -> str:
        """What `attach` needs. The other process reads the config from the files."""
        if not self._is_finished:
            self._history.run_checks()
            self._shard.flush()
            self._history.expect_others()
        return json.dumps([None if self.disabled else self.sync_dir, self.id, self.step])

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
        """Give a key, or those that a trailing `*` matches, an x axis or a kind of summary.

        A key's own definition wins over a glob, and a longer glob over a shorter one. The run keeps
        its definitions, so a resume need not repeat them.

        `summary="best"` is the maximum or the minimum by `goal`, and both without one. The extremes
        pass over NaN. A row gets the latest value of its axis, once the axis has had one. A late
        row does not, and a plot takes the value that its step has.
        """
        metric = self._metrics.define(name, step_metric, step_sync, summary, goal, overwrite)
        self._update_record(**self._metrics.as_record())
        return metric

    def alert(
        self,
        title: str,
        text: str,
        level: str | None = None,
        wait_duration: float | timedelta | None = None,
    ) -> None:
        """Raise the storage's alert, unless this title was just raised."""
        wait = 60 if wait_duration is None else wait_duration
        wait_s = wait.total_seconds() if isinstance(wait, timedelta) else wait
        title, text, level = as_text(title), as_text(text), as_text(level or "INFO")
        now = time.monotonic()
        if not self.disabled and now >= self._alerted.get(title, now):
            self._alerted[title] = now + wait_s
            title = title if title.strip() else "Alert"
            self._shard.storage.alert_at(self.step, title, text, level_named(level))

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """Write everything and release the directory. With a code other than 0, it has failed."""
        if exit_code is None:
            self._end(HostedStorage.close)
        else:
            self.__exit__(SystemExit, SystemExit(exit_code), None)

    def _label(self, **labels: object) -> None:
        """Transformers calls this as it starts, and tells wandb nothing of a checkpoint.

        Its state does. The steps that it is about to repeat are rewound.
        """
        state = sys._getframe(1).f_locals.get("state")  # noqa: SLF001
        done = getattr(state, "global_step", 0)
        if done and self.resumed and self.step == self.starting_step and self._shard.is_alone():
            from steptally.reading import read_stats

            points = zip(*map(reversed, read_stats(self.sync_dir, _TRAINERS_STEP)), strict=True)
            if repeated := [step for step, _ in takewhile(lambda point: point[1] > done, points)]:
                self._shard.release()
                self._history.step = min(repeated)
                self._resume(storage := self._shard.open(may_lead=True, first_step=self.step))
                storage.update_config(as_config(self.config.as_dict()))

    def _start(self, target: RunTarget, config: Row) -> Row:
        """Open the storage of the process that called `init`. Return the run's earlier config."""
        has_past = target.is_known or target.first_step is not None
        if not target.is_known:
            self._describe()
        if not has_past:
            self._update_record(summaries={})
        may_lead = self.settings.x_primary is not False
        storage = self._shard.open(may_lead=may_lead, first_step=target.first_step)
        leads = storage.settings.shard is None
        if target.directory:
            Path(self.dir).mkdir(exist_ok=True)
        if has_past and leads:
            self._resume(storage)
        elif has_past:  # After a restart, this shard may have been another process's.
            self._history.step = max(self.step, self._record.get("starting_step", 0))
        earlier = self._stored_config() if has_past else {}
        if leads and not has_past:
            storage.save_config(config)
        else:
            same = {k for k in config.keys() & earlier if repr(config[k]) == repr(earlier[k])}
            storage.update_config({key: value for key, value in config.items() if key not in same})
        self._shard.starter, self.starting_step = os.getpid(), self.step
        return earlier

    def _resume(self, storage: HostedStorage) -> None:
        has_definitions = "summaries" in self._record
        highest = self._summary.resume(storage, has_definitions=has_definitions)
        if highest is not None:  # Another process may have come further.
            self._history.step = max(self.step, highest + 1)
        if not has_definitions:
            link_earlier_files(Path(self.sync_dir))
        self._describe()
        self._update_record(**self._metrics.as_record(), starting_step=self.step)

    def _stored_config(self) -> Row:
        from steptally.reading import open_run

        try:
            return {} if self.disabled else open_run(self.sync_dir).config
        except ReadError:  # An unpickled run may be on another machine.
            return {}

    def _prepare(self, storage: HostedStorage) -> None:
        def show_config() -> None:
            put_hparams(self._shard.storage, self.config.as_dict())

        # TensorBoard shows only the first hparams that it finds, so they wait for the first row.
        self._history.leave_shortcut(show_config)
        # The last one given is called first.
        storage.before_closing(lambda: self._summary.settle(storage))
        storage.before_closing(lambda: self._save_again(storage))
        storage.before_closing(self._history.run_checks)

    def _end(self, close: Callable[[HostedStorage], None]) -> None:
        while self._shard.when_finished:
            self._shard.when_finished.pop()()
        unfinished.pop(self, None)
        try:
            if storage := self._shard.opened:
                close(storage)
        finally:
            self._shard.is_finished = True
            self._history.leave_shortcut()

    def _describe(self) -> None:
        """Put the settings in the run's record, where those that were not given stay."""
        settings = self.settings
        given = {
            "project": self.project,
            "entity": settings.entity,
            "name": settings.run_name,
            "notes": settings.run_notes,
            "tags": _as_tags(settings.run_tags or ()),
            "group": settings.run_group,
            "job_type": settings.run_job_type,
            "sinks": settings.sinks,
            "auto_resume": settings.resume == "auto" and [socket.gethostname(), settings.run_name],
        }
        name = f"dummy-{self.id}" if self.disabled else self.id
        record = {"id": self.id, "name": name, "tags": (), "started": time.time()} | self._record
        self._update_record(**record | {key: value for key, value in given.items() if value})

    def _update_record(self, **changes: Any) -> None:
        earlier, self._record = self._record, self._record | changes
        if self._record != earlier and not self.disabled:
            with self._history.lenient.skipping(RECORD):
                update_record(Path(self.sync_dir), changes, earlier)


def attach(attach_id: str, **_: Any) -> Run:
    """Return the run that another process has sent. It gets a shard when it first logs."""
    directory, run_id, step = json.loads(attach_id)
    for run in reversed(list(unfinished)):
        if run.id == run_id and directory in (None, run.sync_dir):
            return run
    record = read_record(Path(directory)) if directory else {}
    settings = Settings(project=record.get("project", "uncategorized"), run_id=run_id)
    settings.mode = "offline" if directory else "disabled"
    target = RunTarget(directory and Path(directory), run_id, is_known=True)
    return Run(settings, target, {}, sent_at_step=step)


def _after_fork(call: Callable[[History], None]) -> None:
    for history in list(unfinished.values()):
        call(history)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_parent=partial(_after_fork, History.expect_others),
        after_in_child=partial(_after_fork, History.leave_to_parent),
    )
