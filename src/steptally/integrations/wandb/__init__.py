"""In the place of `import wandb`: the same calls, written to a local run. It needs no network."""

import builtins
import os
import sys
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import IO, Any

from steptally.integrations.wandb import _files, errors
from steptally.integrations.wandb._artifact import Artifact
from steptally.integrations.wandb._config import Config, default_entries, entries_of
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._hooks import follow_lightning, monitor_gym
from steptally.integrations.wandb._imports import SUBMODULES, alias
from steptally.integrations.wandb._media import (
    Audio,
    Classes,
    Histogram,
    Html,
    Image,
    Molecule,
    Object3D,
    Plotly,
    Video,
)
from steptally.integrations.wandb._run import AlertLevel, Run, attach, unfinished
from steptally.integrations.wandb._setup import Settings, choose_target, project_directory, resolve
from steptally.integrations.wandb._table import Table, plot_table
from steptally.integrations.wandb.errors import CommError, Error, UsageError
from steptally.util.notices import warn

__all__ = [
    "AlertLevel", "Artifact", "Audio", "Classes", "CommError", "Config", "Error", "Histogram",
    "Html", "Image", "Molecule", "Object3D", "Plotly", "Run", "Settings", "Table", "UsageError",
    "Video", "alert", "api", "attach", "config", "define_metric", "errors", "finish", "init",
    "install", "join", "log", "login", "plot_table", "require", "restore", "run", "setup",
    "summary", "teardown", "termerror", "termlog", "termwarn",
]  # fmt: skip
# The release of wandb that this follows. Frameworks test for features by it.
__version__ = "0.32.0"


class _BeforeInit:
    """Stands for `config`, `summary` or `log`. One that was imported early follows the run."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._target(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target(), name, value)

    def __getitem__(self, key: str) -> Any:
        return self._target()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._target()[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._target()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._target()(*arguments, **options)

    def _target(self) -> Any:
        if run is None:
            raise Error(f"Call wandb.init() before using wandb.{self._name}.")
        return getattr(run, self._name)


run: Run | None = None
config: Any = _BeforeInit("config")
summary: Any = _BeforeInit("summary")
log: Any = _BeforeInit("log")
define_metric: Any = _BeforeInit("define_metric")
alert: Any = _BeforeInit("alert")

# Scripts log in, or leave wandb out, if they find no key.
api = SimpleNamespace(api_key="local", default_entity=None, is_authenticated=True)
login = require = setup = ensure_configured = errors.needless
Artifact.log_to_current_run = _BeforeInit("log_artifact")
_attach = attach  # Lightning calls this one.

_RUN_CALLS = (
    *("log_artifact", "log_model", "mark_preempting", "pin_config_keys", "save", "unwatch"),
    *("use_artifact", "use_model", "watch", "log_code"),
)
_is_patched = False


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Iterable[str] | None = None,
    config: Any = None,
    config_exclude_keys: Iterable[str] | None = None,
    config_include_keys: Iterable[str] | None = None,
    *,
    group: str | None = None,
    job_type: str | None = None,
    tensorboard: bool | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Start or resume a run in `<dir or "runs">/<project>/<name or id>`.

    `options` are the rest of wandb's, such as `mode`, `resume`, `reinit` and `sync_tensorboard`.

    A name that is unfit for a path is shortened, with a checksum. `sinks=` is not wandb's: it takes
    names of sinks, and the run keeps them for its other processes, its resumes and its forks.
    `save_code=True` saves the main script. `mode="disabled"` accepts everything and writes nothing.

    `reinit` says what to do if a run is open:

    - By default, a script gets the open run back, with a warning. A notebook finishes it first.
    - True or "finish_previous" finishes the open runs first.
    - "create_new" starts another run, and leaves `wandb.run` as it is.
    """
    options |= {"entity": entity, "project": project, "root_dir": dir, "run_id": id}
    options |= {"run_name": name, "run_notes": notes, "run_tags": tags}
    chosen = resolve(settings, run_group=group, run_job_type=job_type, **options)
    entries = entries_of(config)
    kept = set(entries if config_include_keys is None else config_include_keys)
    kept -= set(config_exclude_keys or ())

    is_notebook = hasattr(getattr(builtins, "get_ipython", lambda: None)(), "kernel")
    chosen.allow_val_change = chosen.allow_val_change or is_notebook
    reinit = is_notebook if chosen.reinit in (None, "default") else chosen.reinit
    if reinit in (True, "finish_previous"):
        teardown()
    elif reinit != "create_new" and (active := [r for r in _active_runs() if not r.disabled]):
        where = active[-1].sync_dir
        warn(f"wandb.init() returned the unfinished run in {where}. Call finish() first.")
        return active[-1]
    for silenced in [each for each in _active_runs() if each.disabled]:
        unfinished[silenced].shard.release()  # Or `get_event_storage` would find two.
    if chosen.monitor_gym:
        monitor_gym(unfinished)
    follow_lightning(unfinished)

    given = {key: value for key, value in entries.items() if key in kept}
    given = default_entries(chosen.config_paths) | given
    with choose_target(chosen) as target:
        new = Run(chosen, target, given)
    history = unfinished[new]
    history.shard.when_finished.append(lambda: _bind(None) if run is new else None)
    if reinit != "create_new":
        _bind(new)
    if tensorboard or chosen.sync_tensorboard or _is_patched:
        _sync_tensorboard(history)
    if chosen.save_code and (program := getattr(sys.modules.get("__main__"), "__file__", None)):
        new.save(program, os.path.dirname(program), "now")
    return new


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """Finish `wandb.run`, if there is one."""
    if run is not None:
        run.finish(exit_code)


join = finish


def restore(
    name: str, run_path: str | None = None, replace: bool = False, root: Any = None
) -> IO[str] | None:
    """Open a file that `wandb.run`, or the run at `run_path`, has saved."""
    if run is None and run_path:
        return _files.restore(
            project_directory(resolve(None)), run_path, name, root or ".", replace
        )
    opened: IO[str] | None = _BeforeInit("restore")(name, run_path, replace, root)
    return opened


def teardown(exit_code: int | None = None) -> None:
    """Finish every run."""
    for each in _active_runs():
        each.finish(exit_code)


def install() -> None:
    """Make `import wandb` give this module, for frameworks that import it themselves.

    It holds for this process and for those that it starts later. Call it before importing the
    framework: it raises UsageError if the real wandb is loaded already.
    """
    alias(sys.modules[__name__])


def termlog(string: str = "", *ignored: object, **also_ignored: object) -> None:
    print(f"wandb: {string}", file=sys.stderr)


termwarn = termerror = termlog


def __getattr__(name: str) -> Any:
    if name in _RUN_CALLS:
        return _BeforeInit(name)
    if name in errors.REFUSED:
        return errors.refusal(name)
    if name in SUBMODULES:
        return SUBMODULES[name]
    raise AttributeError(f"steptally's wandb layer has no {name!r}")


def _patch(*ignored: object, **also_ignored: object) -> None:
    """`wandb.tensorboard.patch`: this run and every later one have `sync_tensorboard=True`."""
    global _is_patched
    _is_patched = True
    if run in unfinished:
        _sync_tensorboard(unfinished[run])


vars(SUBMODULES["tensorboard"])["patch"] = _patch


def _sync_tensorboard(history: History) -> None:
    if history.shard.directory and not history.shard.is_synced:
        from steptally.integrations.wandb._sync import Sync

        history.shard.is_synced = True
        history.shard.when_finished.append(Sync(history).stop)


def _active_runs() -> list[Run]:
    """A forked child has none of its parent's, and a run that was sent here does not count."""
    return [each for each, its in list(unfinished.items()) if its.shard.starter == os.getpid()]


def _bind(current: Run | None) -> None:
    globals()["run"] = current
    for name in ("config", "summary", "log", "define_metric", "alert"):
        globals()[name] = _BeforeInit(name) if current is None else getattr(current, name)
