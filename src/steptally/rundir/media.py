"""The files of images, videos, audio and tensors. Their names follow from their content."""

import os
from collections.abc import Iterator
from contextlib import suppress

from steptally.formats.file import Context
from steptally.schema.layout import MEDIA_FILE_NAME, PRIVATE_DIR
from steptally.util.disk import HeldPath


def store(directory: HeldPath, name: str, content: bytes, context: Context) -> HeldPath:
    """Write the file unless it is there, and return its path."""
    path = directory / name
    try:
        path.parent.mkdir()
    except NotADirectoryError:  # No retry would mend that.
        wanted, path = path, directory / f"{PRIVATE_DIR}/rejected/{path.name}"
        path.parent.mkdir()
        context.warn(
            f"{wanted.parent} is a file, so the media of that key go to {path.parent}, not where "
            "their rows say. Use another key."
        )
    if not path.exists():
        path.write_whole([content], durable=False)
    return path


def media_files(directory: HeldPath) -> Iterator[HeldPath]:
    """Yield those below it, but not those of its streams or of other runs."""
    for name in directory.names():
        path = directory / name
        if MEDIA_FILE_NAME.fullmatch(os.fsencode(name)):
            yield path
        elif name != PRIVATE_DIR and path.is_dir(follow_symlinks=False):
            with suppress(PermissionError, FileNotFoundError):  # It is the user's.
                if not (path / PRIVATE_DIR).exists():
                    yield from media_files(path)
