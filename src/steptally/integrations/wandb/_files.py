"""What a script saves. Its own folder is `files/`, so that it can replace no file of the run's."""

import glob
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from steptally.integrations.wandb._artifact import Artifact, StrPath, add_code
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._setup import newest
from steptally.integrations.wandb._shard import Shard
from steptally.schema.layout import BUILT_IN_SINKS, CONFIG, PRIVATE_DIR
from steptally.schema.paths import check_relative_path, user_path
from steptally.schema.wandb_record import FILES, RECORD
from steptally.storage.hosted import HostedStorage, as_folder_name


class FileCalls:
    """The calls of a `Run` that keep files, and fetch them."""

    id: str
    dir: str
    project: str
    disabled: bool
    _project: Path
    _shard: Shard
    _history: History
    _patterns: dict[tuple[str, str], int]  # Of `save`: each with its base, and who asked for it.
    _copied: dict[Path, tuple[int, int]]  # The time and size of each saved file's source.

    def save(
        self, glob_str: StrPath, base_path: StrPath | None = None, policy: str = "live"
    ) -> list[str]:
        """Copy files to `run.dir` now and, unless `policy` is "now", again when the run ends.

        No rewind takes them, since one may be the checkpoint that it goes back to.
        """
        pattern, base = str(user_path(glob_str)), base_path
        if policy not in ("live", "now", "end"):
            raise ValueError(f"policy={policy!r} is not one of live, now and end")
        if base is None:  # As in wandb: an absolute pattern keeps its last folder.
            base = os.path.dirname(os.path.dirname(pattern)) if os.path.isabs(pattern) else "."
        pattern, base = os.path.abspath(pattern), os.path.abspath(user_path(base))
        if not Path(pattern).is_relative_to(base):
            raise ValueError(f"{pattern} is not in {base}, so it was not saved. Pass base_path=.")
        if policy != "now":
            self._patterns[pattern, base] = os.getpid()
        return self._copy(self._shard.storage, pattern, base)

    def restore(
        self, name: str, run_path: str | None = None, replace: bool = False, root: Any = None
    ) -> IO[str] | None:
        """Open a file that this run, or the one at `run_path`, has saved."""
        if self.disabled:
            return None
        return restore(self._project, run_path or self.id, name, root or self.dir, replace)

    def log_artifact(
        self,
        artifact_or_path: Artifact | StrPath,
        name: str | None = None,
        type: str | None = None,
        aliases: Iterable[str] | None = None,
        tags: Iterable[str] | None = None,
    ) -> Artifact:
        """Keep an artifact, or a file or a folder, as the next version of its name.

        It belongs to the step of the last `log`, so a rewind to before that step sets it aside.
        """
        artifact = artifact_or_path
        if not isinstance(artifact, Artifact):
            name = name or f"run-{self.id}-{Path(artifact).name}".replace(":", "_")
            path, artifact = user_path(artifact), Artifact(name, type or "unspecified")
            (artifact.add_dir if os.path.isdir(path) else artifact.add_file)(path)
        artifact.aliases += [aliases] if isinstance(aliases, str) else aliases or ()
        artifact.tags += tags or ()
        if artifact.is_draft():
            artifact.store_in(self._shard.storage, self._project, self._history.last_step)
        else:
            artifact.save()
        return artifact

    def use_artifact(
        self,
        artifact_or_name: Artifact | str,
        type: str | None = None,
        aliases: Any = None,
        **_: Any,
    ) -> Artifact:
        """Find an artifact that a run of this project has logged, or raise CommError."""
        if isinstance(artifact_or_name, Artifact):
            return self.log_artifact(artifact_or_name, aliases=aliases)
        return Artifact.find(self._project, artifact_or_name, type)

    def log_model(self, path: StrPath, name: str | None = None, aliases: Any = None) -> None:
        self.log_artifact(path, name, "model", aliases)

    def use_model(self, name: str) -> str:
        model = self.use_artifact(name, "model")
        return model.file() if len(model.files()) == 1 else model.download()

    def log_code(
        self,
        root: StrPath | None = ".",
        name: str | None = None,
        include_fn: Callable[..., bool] | None = None,
        exclude_fn: Callable[..., bool] | None = None,
    ) -> Artifact:
        """Keep the `.py` files below `root`, or those that the two functions choose."""
        code = Artifact(name or f"source-{self.project}", "code")
        if not self.disabled:
            add_code(code, root or ".", include_fn, exclude_fn)
        return self.log_artifact(code)

    def _save_again(self, storage: HostedStorage) -> None:
        """Scripts call `save` before a file is there, and go on changing it."""
        for (pattern, base), asker in list(self._patterns.items()):
            if asker == os.getpid():
                self._copy(storage, pattern, base)

    def _copy(self, storage: HostedStorage, pattern: str, base: str) -> list[str]:
        if (run := self._shard.directory) is None:
            return []
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        paths = [path for match in map(Path, matches) for path in (match, *match.rglob("*"))]
        saved = []
        for path in filter(Path.is_file, dict.fromkeys(paths)):
            if path.is_relative_to(run):
                saved.append(str(path))
                continue
            if _belongs_to_a_run(path, pattern, base):
                continue
            name, found = f"{FILES}/{path.relative_to(base).as_posix()}", path.stat()
            if self._copied.get(run / name) != (stamp := (found.st_mtime_ns, found.st_size)):
                storage.save_shared_file(name, partial(shutil.copyfile, path))
                self._copied[run / name] = stamp
            saved.append(str(run / name))
        return saved


def _belongs_to_a_run(path: Path, pattern: str, base: str) -> bool:
    """A pattern such as `*` reaches the earlier runs, and their copies of the runs before them."""
    searched = (folder for folder in path.parents if not Path(pattern).is_relative_to(folder))
    is_private = any(part.startswith(PRIVATE_DIR) for part in path.relative_to(base).parts)
    return is_private or any((folder / RECORD).exists() for folder in searched)


def restore(project: Path, run_path: str, name: str, root: Any, replace: bool) -> IO[str]:
    """`run_path` is `[[entity/]project/]id`. The file is copied to `root`, unless it is there."""
    *outer, run_id = run_path.split("/")
    project = project.with_name(as_folder_name(outer[-1])) if outer else project
    target = user_path(root) / check_relative_path(name, "the file")
    run = newest(project, id=run_id)
    if replace or not target.exists():
        # Version 0.1 had no folder for the script's files.
        source = run and (run / FILES if (run / FILES).is_dir() else run) / name
        if not (source and source.is_file()):
            raise ValueError(f"No run {run_id!r} in {project} has saved the file {name!r}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(shutil.SameFileError):
            shutil.copyfile(source, target)
    return target.open()


def link_earlier_files(run: Path) -> None:
    """Version 0.1 gave scripts the run's own directory. They find what they saved there."""
    own = {FILES, RECORD, CONFIG, *BUILT_IN_SINKS.values()}
    for path in run.iterdir():
        is_own = path.name in own or path.name.startswith((PRIVATE_DIR, "events.out."))
        if not (is_own or (path / PRIVATE_DIR).exists()):
            with suppress(OSError):
                (run / FILES / path.name).symlink_to(Path("..", path.name))
