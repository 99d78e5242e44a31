"""The constructor's arguments, each checked before anything is opened."""

import math
import numbers
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steptally.schema.layout import BUILT_IN_SINKS, MAX_SINKS
from steptally.schema.mirror import check_url, implied_url, is_url, local_directory
from steptally.schema.paths import check_file_name
from steptally.storage.ranks import Rank, find_rank
from steptally.storage.resume.marks import Mark
from steptally.storage.values import check_step

OnFull = Literal["wait", "drop", "raise"]

_MIN_PENDING_BYTES = 64 << 10
_MAX_PENDING_BYTES = 1 << 40


class DeclaredSink(NamedTuple):
    name: str
    source: bytes | str  # A pickle, or the name of a built-in sink, which the caller need not load.
    is_custom: bool = False


class Settings(NamedTuple):
    """`EventStorage`'s checked arguments. `resume=` is in `mark`, `resume_step` or `goes_on`."""

    start_iter: int | None
    flush_period: float
    sinks: tuple[DeclaredSink, ...]
    config: dict[str, Any] | None
    mark: Mark | None
    resume_step: int | None
    goes_on: bool  # `resume=True`
    shard: str | None
    rank: Rank | None
    nested: bool
    on_full: OnFull
    max_pending_bytes: int
    workers: int | None
    writer: str
    console: bool | tuple[str, ...]
    total_steps: int | None
    monitor: bool
    trace: bool
    provenance: bool
    stall_timeout: float
    notify: tuple[str, ...]
    hung_after: float | None
    mirror: str | None
    mirror_period: float
    outer_run: str | None = None  # The folder of the run that this one is nested in.
    is_helper: bool = False  # Its process may idle or be killed, and the run be none the worse.

    @property
    def resume(self) -> Mark | int | bool | None:
        return self.mark or self.goes_on or self.resume_step

    def mirror_of(self, directory: Path) -> str | None:
        """Return the URL of the directory that these settings open, which may be a shard's."""
        if self.mirror is None:
            return implied_url(directory)
        return f"{self.mirror}/{self.shard}" if self.shard else self.mirror


_SCHEMES = "s3[an]?|gc?s|az|abfss?|wasbs?|adl|oss|r2|hdfs|hf|https?|s?ftp"
# `Path` and `os.path` turn "s3://bucket" into "s3:/bucket", or put a directory before it.
_URL = re.compile(
    r"://|^\s*[a-z][a-z\d+.-]+:[/\\]|^\s*arn:aws"
    rf"|[/\\]({_SCHEMES}):[/\\]",
    re.IGNORECASE,
)


def check_output_dir(output_dir: object) -> str | None:
    if output_dir is None:
        return None
    if not isinstance(output_dir, str | os.PathLike):
        hint = "; pass a first step as start_iter=" if isinstance(output_dir, int) else ""
        raise TypeError(f"output_dir must be a path or None, not {output_dir!r:.100}{hint}")
    path = os.fsdecode(output_dir)
    if not path or "\0" in path:
        raise ValueError(f'output_dir={path!r} is not a path; the current directory is "."')
    if is_url(path):
        return str(local_directory(check_url(path, "output_dir")))
    if _URL.search(path):
        raise ValueError(
            "output_dir is a URL that cannot be used. A mirror's is a str, not a Path, and begins "
            "with s3://, gs://, az:// or file://"
        )
    return path


def check_mirror(mirror: object, output_dir: object) -> str | None:
    if mirror is not None and is_url(output_dir):
        raise ValueError("output_dir is a URL, and so the mirror; leave mirror= out")
    return None if mirror is None else check_url(mirror, "mirror")


def check_seconds(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r:.100}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds, not {value!r}")
    return float(value)


def check_count(value: Any, name: str, lowest: int, highest: float = math.inf) -> int:
    if not lowest <= (count := check_step(value, name)) <= highest:
        raise ValueError(f"{name} must be from {lowest:,} to {highest:,}, not {count:,}")
    return count


def check_pending_bytes(value: Any) -> int:
    return check_count(value, "max_pending_bytes", _MIN_PENDING_BYTES, _MAX_PENDING_BYTES)


def check_choice(value: Any, name: str, *choices: Any) -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {choices}, not {value!r:.100}")
    return value


def check_workers(workers: Any) -> int | None:
    return None if workers is None else check_count(workers, "workers", 0, 256)


def check_shard(shard: Any) -> tuple[str | None, Rank | None]:
    """Return the shard's name, and which rank this process is."""
    if isinstance(shard, str) and shard == "auto":
        rank = find_rank() or Rank("rank0", 1)
        return rank.shard, rank
    if shard is not None:
        is_name = isinstance(shard, str)
        shard = (
            check_file_name(shard, "shard") if is_name else f"rank{check_count(shard, 'shard', 0)}"
        )
    with suppress(ValueError):  # Outside a job, RANK may mean something else.
        return shard, find_rank()
    return shard, None


def check_console(console: Any) -> bool | tuple[str, ...]:
    if console is None or isinstance(console, bool):
        return bool(console)
    keys = (
        (console,) if isinstance(console, str) or not isinstance(console, Iterable) else (*console,)
    )
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"console must be True or the keys to show, not {console!r:.100}")
    return keys


def check_sinks(sinks: Any, writer: str) -> tuple[DeclaredSink, ...]:
    if isinstance(sinks, str) or _is_sink(sinks) or not isinstance(sinks, Iterable):
        sinks = [sinks]
    checked = tuple(_declare_sink(sink, writer) for sink in sinks)
    names = [sink.name for sink in checked]
    if len(set(names)) < len(names) or len(names) > MAX_SINKS:
        raise ValueError(f"sinks must be at most {MAX_SINKS}, each with its own file, not {names}")
    return checked


def _is_sink(value: Any) -> bool:
    base = sys.modules.get("steptally.formats.sink")
    return base is not None and isinstance(value, base.Sink)


def _declare_sink(sink: Any, writer: str) -> DeclaredSink:
    if isinstance(sink, str):
        source = check_choice(str(sink), "a sink's name", *BUILT_IN_SINKS)
        return DeclaredSink(BUILT_IN_SINKS[source], source)
    if not _is_sink(sink):
        raise TypeError(f"a sink must be a name or a Sink instance, not {sink!r:.100}")

    import pickle

    from steptally.formats.registry import name_of
    from steptally.formats.sink import is_custom

    if source := name_of(sink):
        return DeclaredSink(sink.name, source)
    kind = type(sink).__qualname__
    name = check_file_name(getattr(sink, "name", None), f"{kind}.name, set by Sink.__init__,")
    try:
        pickled = pickle.dumps(sink)
    except Exception as error:
        raise ValueError(
            f"The writer cannot load the sink {kind}: {error}. Define its class at the top level "
            "of an importable module, and give it only attributes that can be pickled."
        ) from error
    if writer == "process" and type(sink).__module__ in ("__main__", "__mp_main__"):
        raise ValueError(
            f"The writer cannot import the sink {kind} from the main script, which it never runs. "
            'Move the class to an importable module, or pass writer="thread".'
        )
    return DeclaredSink(name, pickled, is_custom(sink))


def check_interpreter() -> None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise RuntimeError("steptally's queue relies on the GIL; start Python with PYTHON_GIL=1")
