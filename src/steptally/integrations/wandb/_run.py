"""wandb's `Run`. Each process that has one writes through a storage of its own."""

import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from steptally.errors import ReadError
from steptally.integrations._hosts import SharedByCopies
from steptally.integrations._lenient import Lenient, as_config
from steptally.integrations._media import put_hparams
from steptally.integrations.wandb import _server
from steptally.integrations.wandb._config import Config
from steptally.integrations.wandb._files import FileCalls, link_earlier_files
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._metrics import Metric, Metrics
from steptally.integrations.wandb._places import Place, project_directory, update_record
from steptally.integrations.wandb._settings import Settings
from steptally.integrations.wandb._shard import ALERTS_STREAM, Shard
from steptally.integrations.wandb._summary import Summary
from steptally.integrations.wandb._watch import WatchCalls
from steptally.schema.layout import Row
from steptally.schema.wandb_record import FILES, RECORD, read_record
from steptally.storage.hosted import HostedStorage, as_text

_TRAINERS_STEP = "train/global_step"

# The unfinished runs of this process: those that it began, inherited or was sent.
unfinished: list["Run"] = []


class AlertLevel(StrEnum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


def _recorded(name: str, convert: Callable[[Any], Any] = as_text) -> Any:
    """Return a property that is kept in the run's record."""

    def assign(run: "Run", value: Any) -> None:
        run._note(**{name: None if value is None else convert(value)})  # noqa: SLF001

    def get(run: "Run") -> Any:
        value = run._record.get(name)  # noqa: SLF001
        return None if value is None else convert(value)

    return property(get, assign)


def _as_tags(tags: Any) -> tuple[str, ...]:
    return tuple(map(as_text, tags))


class Run(SharedByCopies, FileCalls, WatchCalls):
    """Get one from `wandb.init`."""

    name, notes, tags = _recorded("name"), _recorded("notes"), _recorded("tags", _as_tags)
    entity, group, job_type = _recorded("entity"), _recorded("group"), _recorded("job_type")
    url = project_url = sweep_url = sweep_id = None
    mark_preempting = pin_config_keys = staticmethod(_server.needless)

    def __init__(self, settings: Settings, config: Config, place: Place) -> None:
        """It opens nothing yet."""
        self.settings = self._settings = settings
        self.config, self.project, self.id = config, settings.project, place.id
        self.disabled, self.offline = place.directory is None, settings.mode == "offline"
        self.resumed, self.start_time, self.starting_step = place.is_known, time.time(), 0
        self.sync_dir = str(place.directory or tempfile.gettempdir())
        self.dir = str(place.directory / FILES) if place.directory else self.sync_dir
        self._record = read_record(place.directory) if place.directory else {}
        self._project = place.directory.parent if place.directory else project_directory(settings)
        self._starter: int | None = None  # The process that called `init`.
        self._alerted: dict[str, float] = {}
        self._hooks, self._patterns, self._copied = {}, {}, {}
        self._when_finished: list[Callable[[], None]] = [self.unwatch]
        self._is_synced = False

        self._lenient, self._shard = Lenient(), Shard(place.directory)
        self._metrics = Metrics(self._record)
        self._history = History(self._shard, self._metrics, self._lenient)
        self.summary = Summary(self._shard, self._history, self._metrics, self._lenient)
        self.log = self._history.log
        self._shard.when_opened.append(self._prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(lambda storage: storage.__exit__(kind, error, traceback))

    def __reduce__(self) -> Any:
        return attach, (self._attach_id,)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _server.REFUSED:
            raise AttributeError(f"steptally's wandb.Run has no {name!r}")
        return _server.refusal(name)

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
            self.config._store_inner_changes()  # noqa: SLF001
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
        """Give a key, or those that a trailing `*` matches, an x axis or a kind of summary."""
        metric = self._metrics.define(name, step_metric, step_sync, summary, goal, overwrite)
        self._note(**self._metrics.as_record())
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
            self._shard.storage.stream(ALERTS_STREAM, ["jsonl"]).log(line, root_step=self.step)
            print(f"{level}: {title}: {text}", file=sys.stderr)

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

    def _sync(self) -> None:
        if not (self._is_synced or self.disabled):
            from steptally.integrations.wandb._sync import Sync

            self._is_synced = True
            self._when_finished.append(Sync(self._shard, self._history, self._lenient).stop)

    def _start(self, place: Place) -> None:
        """Open the storage of the process that called `init`."""
        given, has_past = (
            as_config(self.config.as_dict()),
            place.is_known or place.first_step is not None,
        )
        if not place.is_known:
            self._describe()
        if not has_past:
            self._note(summaries={})
        may_lead = self.settings.x_primary is not False
        storage = self._shard.open(may_lead=may_lead, first_step=place.first_step)
        leads = storage.settings.shard is None
        if place.directory:
            Path(self.dir).mkdir(exist_ok=True)
        if has_past and leads:
            self._resume(storage)
        elif has_past:  # After a restart, this shard may have been another process's.
            self._history.step = max(self.step, self._record.get("starting_step", 0))
        earlier = self._bind_config() if has_past else self._bind_config({})
        if leads and not has_past:
            storage.save_config(given)
        else:
            changed = {
                k: v for k, v in given.items() if k not in earlier or repr(v) != repr(earlier[k])
            }
            storage.update_config(changed)
        self._starter, self.starting_step = os.getpid(), self.step

    def _resume(self, storage: HostedStorage) -> None:
        has_definitions = "summaries" in self._record
        highest = self.summary._resume(storage, has_definitions=has_definitions)  # noqa: SLF001
        if highest is not None:  # Another process may have come further.
            self._history.step = max(self.step, highest + 1)
        if not has_definitions:
            link_earlier_files(Path(self.sync_dir))
        self._describe()
        self._note(**self._metrics.as_record(), starting_step=self.step)

    def _bind_config(self, earlier: Row | None = None) -> Row:
        """Return what the config had before this process came, which by default is read."""
        if earlier is None:
            from steptally.reading import open_run

            earlier = {}
            with suppress(ReadError):  # An unpickled run may be on another machine.
                earlier = {} if self.disabled else open_run(self.sync_dir).config
        self.config._bind(  # noqa: SLF001
            lambda changed: self._shard.storage.update_config(changed),
            self._history.leave_shortcut,
            earlier,
            may_change=bool(self.settings.allow_val_change),
        )
        return earlier

    def _prepare(self, storage: HostedStorage) -> None:
        def show_config() -> None:
            put_hparams(self._shard.storage, self.config.as_dict())

        # TensorBoard shows only the first hparams that it finds, so they wait for the first row.
        self._history.leave_shortcut(show_config)
        # The last one given is called first.
        storage.before_closing(lambda: self.summary._settle(storage))  # noqa: SLF001
        storage.before_closing(lambda: self._save_again(storage))
        storage.before_closing(self.config._store_inner_changes)  # noqa: SLF001

    def _end(self, close: Callable[[HostedStorage], None]) -> None:
        while self._when_finished:
            self._when_finished.pop()()
        with suppress(ValueError):
            unfinished.remove(self)
        try:
            if storage := self._shard.opened:
                close(storage)
        finally:
            self._shard.is_finished = True
            self._history.leave_shortcut()

    def _describe(self) -> None:
        settings = self.settings
        given = {
            "project": self.project,
            "entity": settings.entity,
            "name": settings.run_name,
            "notes": settings.run_notes,
            "tags": _as_tags(settings.run_tags or ()),
            "group": settings.run_group,
            "job_type": settings.run_job_type,
            "auto_resume": settings.resume == "auto" and [socket.gethostname(), settings.run_name],
        }
        name = f"dummy-{self.id}" if self.disabled else self.id
        record = {"id": self.id, "name": name, "tags": (), "started": time.time()} | self._record
        self._note(**record | {key: value for key, value in given.items() if value})

    def _note(self, **changes: Any) -> None:
        earlier, self._record = self._record, self._record | changes
        if self._record != earlier and not self.disabled:
            with self._lenient.skipping(RECORD):
                update_record(Path(self.sync_dir), changes, earlier)


def attach(attach_id: str, **_: Any) -> Run:
    """Return the run that another process has sent. It gets a shard when it first logs."""
    directory, run_id, step = json.loads(attach_id)
    for run in reversed(unfinished):
        if run.id == run_id and directory in (None, run.sync_dir):
            return run
    record = read_record(Path(directory)) if directory else {}
    settings = Settings(project=record.get("project", "uncategorized"), run_id=run_id)
    settings.mode = "offline" if directory else "disabled"
    run = Run(settings, Config(), Place(directory and Path(directory), run_id, is_known=True))
    run._history.step = step  # noqa: SLF001
    run._bind_config()  # noqa: SLF001
    unfinished.append(run)
    return run


def _after_fork(call: Callable[[History], None]) -> None:
    for run in unfinished:
        call(run._history)  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_parent=partial(_after_fork, History.expect_others),
        after_in_child=partial(_after_fork, History.leave_to_parent),
    )
