"""Work out which files of a directory make up its run, and where its streams and shards are."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.csv.layouts import is_drytorch_file
from steptally.formats.cursor import read_head, unreadable
from steptally.formats.events.parser import (
    is_event_file_name,
    is_mindspore_name,
    is_own_event_file_name,
)
from steptally.formats.records import first_few
from steptally.formats.steps import step_rank
from steptally.formats.wandb import framing
from steptally.reading.foreign import wandb_folders as wandb
from steptally.reading.foreign.verl import STEP_FILE_NAME
from steptally.reading.logfile import LogFile
from steptally.schema import mirror
from steptally.schema.layout import PRIVATE_DIR, ROOT_STEP, STEP, TIME
from steptally.schema.manifest import Manifest, read_manifest
from steptally.schema.wandb_record import FILES
from steptally.util import source

# Each of these holds a whole run. JSON comes first, since it keeps types and late keys.
_KNOWN_NAMES = (
    *("history.json", "history.json.zst", "history.json.gz"),
    *("result.json", "metrics.json", "progress.json", "trainer_state.json"),
    *("progress.csv", "metrics.csv", "results.csv", "progress.txt"),
    *("scalars.json", "wandb-history.jsonl"),
)
# The formats of a manifest that can be read.
JSON_LINES = ("jsonl", "jsonl.zst")
_READABLE = (*JSON_LINES, "csv")
_COMPRESSED = re.compile(r"(\.(?:jsonl?|ndjson))\.(?:zstd?|gz)$", re.IGNORECASE)
_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", framing.SUFFIX)
# Most files that end like these are not logs, so they count only if they have a step column.
_VAGUE_SUFFIXES = (".json", ".log", ".txt")
MAX_VAGUE_FILES = 1000
# What tools write beside a known log: the same rows again, or episodes, which are a stream.
_COMPANION = re.compile(r"progress\.csv|trainer_log\.jsonl|.*monitor\.csv")
_MONITOR = "monitor"
_DVCLIVE = "plots/metrics"
_SHARD_NAME = re.compile(r"rank[-_]?\d+")


class SeveralLogsError(ReadError):
    def __init__(self, directory: Path, paths: list[Path]) -> None:
        names = first_few(path.relative_to(directory) for path in paths)
        super().__init__(f"{directory} holds several runs ({names}). Open one of them.")
        self.paths = paths


@dataclass(frozen=True)
class Location:
    """Where one writer's rows are: a directory or a file. It is listed once, when first asked."""

    path: Path
    only_monitors: bool = False

    @cached_property
    def folder(self) -> "Folder":
        return Folder(self.path)

    @cached_property
    def is_file(self) -> bool:
        return source.stat(self.path).is_file

    @property
    def directory(self) -> Path:
        return self.path.parent if self.is_file else self.path

    def as_file(self) -> LogFile:
        return _log_file(self.path, _manifest(self.path.parent))

    def logs(self) -> list[LogFile]:
        """Return the files to read, one after another. No two of them hold the same rows."""
        if self.is_file:
            return [self.as_file()]
        return self.folder.monitors() if self.only_monitors else self.folder.logs()

    def wandb_files(self) -> list[Path]:
        """Return the logs if wandb's own client wrote them: they also hold the rest of the run."""
        with suppress(ReadError):
            if self.is_file:
                return [self.path] if framing.is_wandb_file(self.path) else []
            if not self.folder.manifest:
                return [log.path for log in self.logs() if log.path.suffix == framing.SUFFIX]
        return []

    def streams(self) -> dict[str, "Location"]:
        return {} if self.only_monitors else self.folder.streams()


# By shard. None is the writer in the run's own directory.
Writers = dict[str | None, Location]


def writers_in(path: Path) -> Writers:
    top = Location(path)
    return dict([(None, top), *top.folder.shards().items()])


class Folder:
    """One listing of a directory, and which of its files are logs.

    The manifest says so for our runs. For other tools' runs it is told from names and first rows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = _manifest(path)
        self.names, folders = _list(path)
        # What the manifest lists needs no looking at, and a run may have thousands of streams.
        listed = {PRIVATE_DIR, *(self.manifest.streams if self.manifest else ())}
        others = [path / name for name in folders if name not in listed]
        self.closed = {child for child in others if source.is_forbidden(child)}
        others = [child for child in others if child not in self.closed]
        self.hidden = [child for child in others if child.name.startswith(".")]
        self.children = [child for child in others if not child.name.startswith(".")]

    def logs(self) -> list[LogFile]:
        if (known := self.known_logs) or self.manifest:
            self._refuse_unreadable(known)
            return known
        if renamed := self._renamed():
            return renamed[:1]
        loose = self._candidates()
        if len(loose) > 1:
            raise SeveralLogsError(self.path, [log.path for log in loose])
        return loose

    @cached_property
    def known_logs(self) -> list[LogFile]:
        """The logs that mark this directory as a run, unlike a table lying about."""
        if found := self._vouched_for() or self._drytorch() or self._metric_files():
            return found
        named = self._named()
        filled = [log for log in named if not log.is_empty()]
        if not self.manifest and (filled[1:] or self._events()):
            filled = [log for log in filled if not _is_one_object(log)]
        if not filled and self._events():
            with suppress(SeveralLogsError):
                filled = self._renamed()
        if filled:
            return [*self._earlier_than(filled[0], filled[1:]), filled[0]]
        if named and self.manifest and self.manifest.closed is None:
            return named[:1]  # Its first rows are on their way, and the events hold no others.
        known = self._events() or self.monitors() or named[:1]
        return known or self._wandb() or self.step_files() or self._verl_log()

    def own_logs(self) -> list[LogFile]:
        """Return the files that our built-in sinks wrote, in every format."""
        events = filter(is_own_event_file_name, self.names)
        named = [
            log for log in self._named() if log.settings or TIME in (log.first_counters() or ())
        ]
        return named + list(map(self._file, events))

    def monitors(self) -> list[LogFile]:
        return [self._file(name) for name in self.names if name.endswith("monitor.csv")]

    def streams(self) -> dict[str, Location]:
        listed = [self.path / name for name in (self.manifest.streams if self.manifest else ())]
        found = [
            child
            for child in self.children
            if _is_stream(child) or (not self.manifest and _holds_stream_rows(child))
        ]
        if not self.manifest and self.known_logs:
            found += self._rollout_folders()
        streams = {
            path.relative_to(self.path).as_posix(): Location(path)
            for path in (*listed, *found)
            if source.stat(path).is_folder
        }
        if (monitors := self.monitors()) and self.known_logs != monitors:
            streams.setdefault(_MONITOR, Location(self.path, only_monitors=True))
        return self._tables_beside() | streams

    def shards(self) -> dict[str, Location]:
        return {
            child.name: Location(child)
            for child in (*self.hidden, *self.children)
            if _is_shard(child)
        }

    def vague_names(self) -> list[str]:
        return [name for name in self.names if _unpacked(name).lower().endswith(_VAGUE_SUFFIXES)]

    def logs_with_steps(self) -> list[LogFile]:
        return list(filter(_has_steps, self._candidates()))

    def _refuse_unreadable(self, logs: list[LogFile]) -> None:
        """A run whose rows are only in files that we cannot read must not pass for an empty one."""
        files = self.manifest.files if self.manifest else {}
        unknown = [
            name for name in self.names if files.get(name, {}).get("format", "csv") not in _READABLE
        ]
        unknown = [name for name in unknown if source.stat(self.path / name).size]
        if unknown and all(log.is_empty() for log in logs):
            entry = files[unknown[0]]
            cause = (
                f"which the custom sink {entry.get('class')} wrote. If that is JSON lines or CSV, "
                "open it by its own path; or log with a built-in sink too"
                if entry["format"] == "custom"
                else f"whose format {entry['format']!r} this steptally does not know. Upgrade it"
            )
            raise ReadError(f"{self.path} has its rows only in {unknown[0]}, {cause}.")

    def _json_lines(self) -> list[str]:
        """Return the manifest's JSON lines: first any with every row, then the latest open's."""
        files, whole = (self.manifest.files, self.manifest.whole) if self.manifest else ({}, {})
        names = [n for kind in JSON_LINES for n in files if files[n].get("format") == kind]
        return sorted(names, key=lambda name: (not whole.get(name), name not in whole))

    def _vouched_for(self) -> list[LogFile]:
        """Return the JSON lines that have every row, if no other tool has logged here too."""
        files, whole = (self.manifest.files, self.manifest.whole) if self.manifest else ({}, {})
        others = [n for n in self.names if n not in files and not is_own_event_file_name(n)]
        if any(n in _KNOWN_NAMES or n.endswith(".csv") or is_event_file_name(n) for n in others):
            return []
        first = self._json_lines()[:1]
        return [self._file(n) for n in first if whole.get(n) and source.stat(self.path / n).size]

    def _tables_beside(self) -> dict[str, Location]:
        """Another tool's run may have more logs, such as eval.csv. Each is a stream."""
        stems = {_stem(log) for log in self.known_logs} if not self.manifest else ()
        # Other JSON beside a log is a config, a summary or a tokenizer.
        logs = self._candidates(skipped=(".json",)) if stems else []
        return {
            _stem(log): Location(log.path)
            for log in logs
            if _stem(log) not in stems and not _COMPANION.fullmatch(log.path.name)
            if _has_steps(log) and TIME not in (log.first_counters() or ())
        }

    def _file(self, name: str) -> LogFile:
        return _log_file(self.path / name, self.manifest)

    def _named(self) -> list[LogFile]:
        files = self.manifest.files if self.manifest else {}
        lines = self._json_lines()
        # A copy that another tool has packed stands in for the original, but no rewind reaches it.
        copies = [name for name in self.names if _unpacked(name) in lines]
        packed = [name for name in copies if _unpacked(name) not in self.names]
        passed_over = {*files, *(copies if self.manifest and self.manifest.rewinds else ())}
        listed = [*lines, *packed, *(n for n in files if files[n].get("format") == "csv")]
        names = dict.fromkeys([*listed, *(n for n in _KNOWN_NAMES if n not in passed_over)])
        logs = [self._file(name) for name in names if name in self.names]
        # A metrics.json or result.json is often one indented summary, and not a log.
        return [log for log in logs if log.path.name in files or not _is_summary(log)]

    def _renamed(self) -> list[LogFile]:
        """Our own files under other names, when no manifest names them."""
        if self.manifest:
            return []
        own = [log for log in self._candidates() if {STEP, TIME} <= set(log.first_counters() or ())]
        if len({repr((log.first_counters() or {}).get(TIME)) for log in own}) > 1:
            raise SeveralLogsError(self.path, [log.path for log in own])
        return sorted(own, key=lambda log: "json" not in Path(_unpacked(log.path.name)).suffix)

    def _earlier_than(self, main: LogFile, others: list[LogFile]) -> list[LogFile]:
        """A format that was turned on late lacks the rows before it, which another may have."""
        start = (main.first_counters() or {}).get(TIME)
        if not isinstance(start, float):
            return []
        # Less a margin, in case a format rounds the time.
        before = start - 1e-5
        for group in [*([log] for log in others), self._events()]:
            earlier = [replace(log, before=before) for log in group]
            row = earlier[0].first_counters() if earlier else None
            if row and (TIME in row or _was_continued(earlier[0])):
                # A file that is wanted whole can be read from its middle, and needs no comparing.
                end = group[0].last_time() if group[0].path.name in self._json_lines() else None
                return group if isinstance(end, float) and end < before else earlier
        return []

    def _events(self) -> list[LogFile]:
        names = [
            name
            for name in self.names
            if is_event_file_name(name) and not name.endswith((".json", ".tmp", ".profile-empty"))
        ]
        # With both kinds present, they hold the same rows.
        tensorboard = [name for name in names if not is_mindspore_name(name)]
        return [self._file(name) for name in tensorboard or names]

    def _drytorch(self) -> list[LogFile]:
        """A model's folder has a file for each source, and a run's has a folder for each model."""
        own = [self.path / name for name in self.names if name.endswith(".csv")]
        if not own and not any(name in self.names for name in _KNOWN_NAMES):
            streams = [
                self.path / name for name in (self.manifest.streams if self.manifest else ())
            ]
            models = {*streams, *(child for child in self.children if not _is_own_run(child))}
            own = [
                child / name
                for child in sorted(models, key=lambda model: source.natural_order(model.name))
                for name in _list(child)[0]
                if name.endswith(".csv")
            ]
        return [_log_file(path, _manifest(path.parent)) for path in own if is_drytorch_file(path)]

    def _metric_files(self) -> list[LogFile]:
        """MLflow and DVCLive keep a file for each metric, whose path is its key."""
        is_mlflow = "meta.yaml" in self.names
        top, suffix = (self.path / "metrics", "") if is_mlflow else (self.path / _DVCLIVE, ".tsv")
        if self.manifest or not source.stat(top).is_folder:
            return []
        paths = sorted(path for path in source.files_below(top) if path.match(f"[!.]*{suffix}"))
        return [
            LogFile(p, metric=p.relative_to(top).as_posix().removesuffix(suffix)) for p in paths
        ]

    def _wandb(self) -> list[LogFile]:
        if self.manifest:
            return []
        files = wandb.run_files(self.path, self.names)
        if not files and (real := Path(os.path.realpath(self.path))).name == FILES:
            files = wandb.run_files(real.parent, _list(real.parent)[0])  # It is `wandb.run.dir`.
        return list(map(LogFile, files))

    def step_files(self) -> list[LogFile]:
        """verl's rollouts are in `<step>.jsonl`. Unlike `<seed>.jsonl`, each starts at its name."""
        names: dict[str, str] = {}
        for name in [] if self.manifest else self.names:
            if STEP_FILE_NAME.fullmatch(plain := _unpacked(name)):
                names[plain] = min(name, names.get(plain, name))  # A packed copy adds no rows.
        logs = [LogFile(self.path / name, {"format": "jsonl"}) for name in names.values()]
        last = list(islice(filter(LogFile.first_counters, reversed(logs)), 2))
        # One file may fit by chance, so it must also open with verl's first key.
        if len(last) == 1 and b'"input":' not in last[0].first_text(16):
            return []
        steps = [(log.first_counters() or {}).get("step") for log in last]
        return logs if last and steps == [int(_stem(log)) for log in last] else []

    def _rollout_folders(self) -> list[Path]:
        found = []
        for child in [] if self.manifest else self.children:
            with suppress(ReadError):
                found += [child] if Folder(child).step_files() else []
        return found

    def _verl_log(self) -> list[LogFile]:
        """With its rollouts beside it, one log of verl's is known to be the folder's run."""
        logs = [self._file(name) for name in self.names if _unpacked(name).endswith(".jsonl")]
        return logs if len(logs) == 1 and self._rollout_folders() and logs[0].is_verl_log() else []

    def _candidates(self, skipped: tuple[str, ...] = ()) -> list[LogFile]:
        tables = [name for name in self.names if _unpacked(name).lower().endswith(_TABLE_SUFFIXES)]
        vague = [name for name in self.vague_names() if not _unpacked(name).endswith(skipped)]
        maybe = [self._file(name) for name in vague] if len(vague) <= MAX_VAGUE_FILES else []
        return [self._file(name) for name in tables] + [log for log in maybe if _has_steps(log)]


def _unpacked(name: str) -> str:
    """Return the name that a file of compressed JSON would have once it is unpacked."""
    return _COMPRESSED.sub(r"\1", name)


def _stem(log: LogFile) -> str:
    return Path(_unpacked(log.path.name)).stem


def _list(directory: Path) -> source.Listing:
    try:
        return source.listing(directory)
    except OSError as error:
        raise unreadable(directory, error) from error


def _manifest(directory: Path) -> Manifest | None:
    try:
        manifest = read_manifest(source.SourcePath(directory))
    except PermissionError:
        return None
    except OSError as error:
        raise unreadable(directory, error) from error
    if manifest and not _is_sound(manifest):
        raise ReadError(
            f"{directory / PRIVATE_DIR} holds a damaged run.json. Delete that one file, and the "
            "logs will be read as they are."
        )
    return manifest


def _is_sound(manifest: Manifest) -> bool:
    def is_inside(name: object) -> bool:
        return isinstance(name, str) and not {"", ".."} & set(name.split("/")) and "\0" not in name

    def is_entry(entry: object) -> bool:
        marks = [entry.get("delimiter"), entry.get("quotechar")] if isinstance(entry, dict) else [0]
        return all(mark is None or (isinstance(mark, str) and len(mark) == 1) for mark in marks)

    return (
        isinstance(manifest.streams, list)
        and isinstance(manifest.files, dict)
        and isinstance(manifest.whole, dict)
        and all(map(is_inside, manifest.streams))
        and all(map(is_entry, manifest.files.values()))
    )


def _log_file(path: Path, manifest: Manifest | None) -> LogFile:
    settings = manifest.files.get(path.name, {}) if manifest else {}
    return LogFile(
        path,
        settings if settings.get("format") in _READABLE else {},
        writer_open=manifest is not None and manifest.closed is None,
    )


def _is_summary(log: LogFile) -> bool:
    return read_head(log.path, 8).split(b"\n")[0].strip() == b"{" and log.first_counters() is None


def _is_one_object(log: LogFile) -> bool:
    """Beside another log, a short JSON object with no step is a summary."""
    head = read_head(log.path, 1 << 16).strip()
    return (
        head[:1] + head[-1:] == b"{}" and not set(b"\n[") & set(head) and not log.first_counters()
    )


def _was_continued(log: LogFile) -> bool:
    return TIME.encode() in read_head(log.path, 1 << 20).split(b"\n", 1)[0]


def _has_steps(log: LogFile) -> bool:
    is_no_log = log.path.name.startswith(
        ("config", "params", "args", "hparams", wandb.SUMMARY_FILE)
    )
    return not is_no_log and any(step_rank(key) is not None for key in log.first_counters() or ())


def _is_stream(directory: Path) -> bool:
    manifest = _manifest(directory)
    return manifest is not None and manifest.kind == "stream"


def _is_own_run(directory: Path) -> bool:
    manifest = _manifest(directory)
    return manifest is not None and manifest.kind == "run"


def _is_shard(directory: Path) -> bool:
    if manifest := _manifest(directory):
        return manifest.kind == "shard"
    has_its_name = bool(_SHARD_NAME.fullmatch(directory.name))
    return has_its_name and not (is_mirror_store(directory) or _holds_stream_rows(directory))


def is_mirror_store(directory: Path) -> bool:
    """Say whether it is what a `file://` mirror keeps, which only its URL makes a run."""
    return source.stat(directory / mirror.FOLDER).is_folder


def _holds_stream_rows(directory: Path) -> bool:
    try:
        folder = Folder(directory)
        logs = [] if folder.manifest else folder.logs()  # A manifest says what kind it is.
    except ReadError:
        return False
    return any(ROOT_STEP in (log.first_counters() or ()) for log in logs[-1:])
