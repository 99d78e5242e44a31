"""wandb's `Artifact`. A version is `artifacts/<name>/v<N>/` in the run that logged it.

Its description is `v<N>.json`, beside that folder. Versions count across the project.
"""

import glob
import inspect
import os
import posixpath
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

import orjson

from steptally.integrations._lenient import Lenient, as_config
from steptally.integrations.wandb._media import as_media
from steptally.integrations.wandb._setup import locked
from steptally.integrations.wandb._shard import SHARDS
from steptally.integrations.wandb._table import Table
from steptally.integrations.wandb.errors import CommError, UsageError
from steptally.schema.paths import check_relative_path, user_path
from steptally.schema.wandb_record import ARTIFACTS, RECORD
from steptally.storage.hosted import HostedStorage, as_folder_name, replace_file

StrPath = str | os.PathLike[str]
Chooser = Callable[..., bool] | None  # It takes a path, and perhaps the root.

_DESCRIBED = ("type", "description", "metadata", "aliases", "tags", "references")
_TABLE = ".table.json"


class Artifact:
    """A named set of files. It is a draft until a run logs it, and then has a version.

    Files are copied as they are added, since a script may delete them before it logs the draft.
    """

    log_to_current_run: Callable[..., object]  # The layer sets it.

    def __init__(
        self, name: str, type: str, description: str | None = None, metadata: Any = None, **_: Any
    ) -> None:
        self.name, self.type, self.description = name, type, description
        self.metadata = {} if metadata is None else metadata
        self.aliases: list[str] = []
        self.tags: list[str] = []
        self.references: dict[str, str] = {}
        self.version: str | None = None
        self._folder = Path(tempfile.mkdtemp(prefix="steptally-artifact-"))
        self._drop_draft = weakref.finalize(self, _remove_draft, self._folder, os.getpid())

    def __repr__(self) -> str:
        return f"<Artifact {self.name}>"

    def __setitem__(self, name: str, item: Any) -> None:
        self.add(item, name)

    def __getitem__(self, name: str) -> Table:
        return self.get(name)

    @property
    def id(self) -> str | None:
        return self.version and self.name

    qualified_name = source_name = id

    def is_draft(self) -> bool:
        return self.version is None

    def wait(self, timeout: float | None = None) -> Self:
        return self

    def add_file(self, local_path: StrPath, name: str | None = None, *_: Any, **__: Any) -> None:
        if not os.path.isfile(local_path := user_path(local_path)):
            raise ValueError(f"{local_path} is not a file, so it was not added to {self.name}.")
        shutil.copyfile(local_path, self._new(name or os.path.basename(local_path)))

    def add_dir(self, local_path: StrPath, name: str | None = None, *_: Any, **__: Any) -> None:
        if not os.path.isdir(local_path := user_path(local_path)):
            raise ValueError(f"{local_path} is not a folder, so it was not added to {self.name}.")
        for folder, _folders, names in os.walk(local_path, followlinks=True):
            for path in filter(Path.is_file, map(Path(folder).joinpath, names)):
                self.add_file(path, Path(name or "", path.relative_to(local_path)).as_posix())

    def new_file(self, name: str, mode: str = "x", encoding: str | None = None) -> IO[Any]:
        return self._new(name).open(mode, encoding=encoding)

    def add_reference(self, uri: object, name: str | None = None, *_: Any, **__: Any) -> None:
        """Only the address is kept."""
        self.references[name or posixpath.basename(str(uri).rstrip("/"))] = str(uri)

    def add(self, obj: Any, name: str, overwrite: bool = False) -> None:
        """Add a table or a medium."""

        def saved(value: Any, stem: str | None = None) -> Any:
            if (media := as_media(value)) is None:
                return value
            extension, content = media.as_file()
            path = f"{stem or f'media/{os.urandom(8).hex()}'}.{extension}"
            self._new(path).write_bytes(content)
            return path

        if isinstance(obj, Table):
            copy = partial(Lenient().copy, name, convert=saved)
            table = {"columns": copy(obj.columns)[0], "data": [copy(row)[0] for row in obj.data]}
            content = orjson.dumps(table, default=lambda array: array.tolist())
            self._new(name + _TABLE).write_bytes(content)
        elif saved(obj, name) is obj:
            raise TypeError(f"{name!r} is neither a table nor a medium; save it with new_file().")

    def get(self, name: str) -> Table:
        return Table(**orjson.loads(self._path(name.removesuffix(_TABLE) + _TABLE).read_bytes()))

    def get_entry(self, name: str) -> Any:
        def download(root: StrPath | None = None, *_: Any, **__: Any) -> str:
            return os.path.join(self.download(root, path_prefix=name), name)

        return SimpleNamespace(
            name=name, path=name, size=self._path(name).stat().st_size, download=download
        )

    get_path = get_entry

    def files(self, *_: Any, **__: Any) -> list[Any]:
        return list(map(self.get_entry, self._names()))

    def file(self, root: StrPath | None = None) -> str:
        if len(files := self.files()) != 1:
            raise ValueError(f"{self.name} has {len(files)} files, not one; use get_entry(name).")
        return str(files[0].download(root))

    def download(
        self, root: StrPath | None = None, *_: Any, path_prefix: str | None = None, **__: Any
    ) -> str:
        """Copy the files to `root`, by default `artifacts/<name>`, and return that folder."""
        if self.references and not path_prefix:
            raise CommError(
                f"{self.name} refers to {self.references}, which steptally cannot fetch."
            )
        top = user_path(root or Path("artifacts", as_folder_name(self.name))).absolute()
        for name in self._names():
            if name.startswith(path_prefix or ""):
                (top / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, top / name)
        return str(top)

    def save(self, *_: Any, **__: Any) -> None:
        """Log it to `wandb.run` or, if it is logged, store changes to its description."""
        if self.is_draft():
            self.log_to_current_run(self)
        elif self._folder.name == self.version:
            replace_file(self._folder.with_suffix(".json"), self._description())

    # The next two are for the run. wandb has no such methods.

    def store_in(self, storage: HostedStorage, project: Path, step: int) -> None:
        """Give a draft its version, and move its files into the run."""
        version, name = "v0", as_folder_name(self.name)
        if storage.output_dir:
            description = self._description()
            with locked(project):  # The description takes the number, so the files need no lock.
                version = f"v{max(_versions(project, name), default=-1) + 1}"
                path = f"{ARTIFACTS}/{name}/{version}"
                storage.save_file(f"{path}.json", lambda new: new.write_bytes(description), step)
            storage.save_file(path, partial(_copy_tree, self._folder), step)
            self._move_to(storage.output_dir / path)
        self.name, self.version = f"{self.name}:{version}", version

    @classmethod
    def find(cls, project: Path, wanted: str, kind: str | None) -> "Artifact":
        """`wanted` is `[[entity/]project/]name[:alias]`, where an alias may be a version."""
        readings = list(_readings(project, wanted))
        for home, name, alias in readings:
            versions = _versions(home, as_folder_name(name))
            for number, folder in sorted(versions.items(), reverse=True):
                described = orjson.loads(folder.with_suffix(".json").read_bytes())
                if alias in ("", "latest", f"v{number}", *described["aliases"]) and folder.is_dir():
                    if kind not in (None, found := described["type"]):
                        raise ValueError(f"{wanted} is of the type {found!r}, not {kind!r}.")
                    artifact = cls(f"{name}:v{number}", found)
                    vars(artifact).update(described, version=f"v{number}")
                    artifact._move_to(folder)
                    return artifact
        searched = " or ".join(dict.fromkeys(str(home) for home, _, _ in readings))
        raise CommError(
            f"No run in {searched} has the artifact {wanted!r}. steptally finds only those that "
            "were logged there; copy others from wandb's server with the real client."
        )

    def _move_to(self, folder: Path) -> None:
        self._drop_draft()
        self._folder = folder

    def _new(self, name: str) -> Path:
        if not self.is_draft():
            raise UsageError(f"{self.name} is logged, so {name!r} was not added. Make a new one.")
        path = self._folder / check_relative_path(posixpath.normpath(name), "the name")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _path(self, name: str) -> Path:
        if not (path := self._folder / check_relative_path(name, "the name")).is_file():
            raise KeyError(f"{self.name} has no file {name!r}")
        return path

    def _names(self) -> list[str]:
        files = sorted(filter(Path.is_file, self._folder.rglob("*")))
        return [path.relative_to(self._folder).as_posix() for path in files]

    def _description(self) -> bytes:
        described = as_config({name: getattr(self, name) for name in _DESCRIBED})
        return orjson.dumps(described, option=orjson.OPT_INDENT_2)


def _readings(project: Path, wanted: str) -> Iterator[tuple[Path, str, str]]:
    """Yield each project, name and alias that `wanted` can mean, since a name may have / and :.

    This project comes before others, and `a:v1` is a version of `a` before it is a name.
    """
    parts = wanted.split("/")
    for start in range(len(parts)):
        home = project.with_name(as_folder_name(parts[start - 1])) if start else project
        pieces = "/".join(parts[start:]).split(":")
        for end in range(1, len(pieces) + 1):
            yield home, ":".join(pieces[:end]), ":".join(pieces[end:])


def add_code(artifact: Artifact, root: StrPath, include: Chooser, exclude: Chooser) -> None:
    """Hidden folders, virtual environments and runs hold nobody's own code."""

    def says(choose: Callable[..., bool], path: str) -> bool:
        return choose(*(path, top)[: len(inspect.signature(choose).parameters)])

    for folder, children, names in os.walk(top := os.path.abspath(root)):
        is_passed_over = not {"pyvenv.cfg", RECORD}.isdisjoint(names) and folder != top
        children[:] = [name for name in children if name[0] != "." and not is_passed_over]
        for path in () if is_passed_over else [os.path.join(folder, name) for name in names]:
            is_wanted = says(include, path) if include else path.endswith(".py")
            if is_wanted and os.path.isfile(path) and not (exclude and says(exclude, path)):
                artifact.add_file(path, Path(path).relative_to(top).as_posix())


def _versions(project: Path, name: str) -> dict[int, Path]:
    pattern = f"{ARTIFACTS}/{glob.escape(name)}/v[0-9]*.json"
    found = [*project.glob(f"*/{pattern}"), *project.glob(f"*/{SHARDS}/{pattern}")]
    return {int(path.stem[1:]): path.with_suffix("") for path in found if path.stem[1:].isdecimal()}


def _copy_tree(source: Path, target: Path) -> None:
    """The draft stays whole if the disk fills. On one file system, no byte is copied."""

    def link_or_copy(file: str, new: str) -> None:
        try:
            os.link(file, new)
        except OSError:
            shutil.copyfile(file, new)

    target.mkdir()
    mode = target.stat().st_mode  # A temporary folder's is for its owner alone.
    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)
    target.chmod(mode)


def _remove_draft(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
