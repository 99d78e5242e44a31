"""`.steptally/run.json`, which says what a directory is and which files it has."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Protocol, Self

import orjson

from steptally.errors import ReadError
from steptally.schema.layout import FORMAT_VERSION, MANIFEST, Kind
from steptally.util.json_text import loads


class Readable(Protocol):
    def __truediv__(self, name: str, /) -> Self: ...
    def read_bytes(self) -> bytes: ...


@dataclass
class Manifest:
    id: str
    kind: Kind
    format: int = 1
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    streams: list[str] = field(default_factory=list)
    rewinds: int = 0
    continues: str | None = None  # The id of a run whose mark began this one, without its rows.
    # The sinks of the latest open that wrote here, and whether each has been given every row.
    whole: dict[str, bool] = field(default_factory=dict)
    # Left by a clean close, so that the next open need not scan files that have not changed.
    closed: dict[str, Any] | None = None

    def to_json(self) -> bytes:
        return orjson.dumps(asdict(self), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def read_manifest(directory: Readable) -> Manifest | None:
    """Return the directory's manifest, or None if it has none. Refuse a newer format."""
    path = directory / MANIFEST
    try:
        stored = loads(path.read_bytes())
        if stored["format"] > FORMAT_VERSION:
            raise ReadError(
                f"{directory} has format version {stored['format']}, and this steptally knows "
                f"up to {FORMAT_VERSION}. Nothing was changed; upgrade steptally to open it."
            )
        return Manifest(**{f.name: stored[f.name] for f in fields(Manifest) if f.name in stored})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise ReadError(
            f"{path} is damaged ({error!r}). Nothing was changed; delete that one file, and the "
            "logs beside it will be used as they are."
        ) from error
