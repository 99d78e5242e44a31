"""What a trainer must learn or fetch from a bucket before an open, done by a short-lived process.

obstore would hang in any fork of a process that has used it, and trainers fork.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from steptally.errors import MirrorError, SteptallyError, StorageBusyError
from steptally.mirror import restore, snapshot
from steptally.mirror.bucket import Bucket
from steptally.schema.mirror import FOLDER
from steptally.schema.wandb_record import RECORD

_notes: list[str] = []


def folders(url: str) -> list[str]:
    return Bucket(url).list()[1]


def fetch(url: str, directory: str, parts: list[str], is_deep: bool = False) -> None:
    """Restore these mirrors below the URL, or all at and below them. Open ones are up to date."""
    for part in parts:
        for below in restore.mirrors_below(f"{url}/{part}".rstrip("/")) if is_deep else [""]:
            with suppress(StorageBusyError):
                path = f"{part}/{below}".strip("/")
                restore.pull(url, Path(directory), path, lambda *_: None, _notes.append)


def fetch_recorded(url: str, directory: str, wanted: dict[str, Any]) -> None:
    """Restore the wandb layer's last run below the URL whose record has these entries."""
    started = {}

    def look(name: str) -> None:
        found = snapshot.load(bucket := Bucket(f"{url}/{name}"))
        if file := found.files.get(RECORD):
            record = orjson.loads(b"".join(snapshot.read_piece(bucket, p) for p in file.pieces))
            if wanted.items() <= record.items():
                started[name] = record.get("started", 0)

    Bucket(url).each(look, folders(url))
    fetch(url, directory, sorted(started, key=started.__getitem__)[-1:], is_deep=True)


def reserve(url: str) -> bool:
    """Take an unused prefix, as `mkdir` takes a name. Of two machines, only one can."""
    bucket = Bucket(url)
    return not any(bucket.list()) and bucket.create(f"{FOLDER}/reserved", b"")


if __name__ == "__main__":
    errand, *arguments = orjson.loads(sys.stdin.buffer.read())
    try:
        answer = {"result": globals()[errand](*arguments)}
    except (SteptallyError, ValueError, OSError) as error:
        answer = {"error": str(error), "is_refusal": not isinstance(error, MirrorError | OSError)}
    sys.stdout.buffer.write(orjson.dumps(answer | {"notes": _notes}))
