"""The paths that readers take: a file's or a folder's, or the URL of a mirror."""

import os
import re
from pathlib import Path

from steptally.errors import ReadError
from steptally.schema.mirror import SCHEMES, check_url
from steptally.schema.paths import user_path
from steptally.util import source

# As it is typed, as `Path` spoils it, and as `os.fspath` gives the path of a run that was found.
_URL = re.compile(rf"/?({'|'.join(SCHEMES)}):/+(.*)", re.DOTALL)


def path_to_read(given: str | os.PathLike[str]) -> Path:
    if isinstance(given, Path) and source.is_mounted(given):
        return given
    if not (found := _URL.fullmatch(os.fsdecode(given))):
        return user_path(given)
    from steptally.mirror.source import mount

    scheme, rest = found.groups()
    try:
        return mount(check_url(f"{scheme}://{'/' * (scheme == 'file')}{rest}", "A mirror's URL"))
    except ValueError as error:
        raise ReadError(str(error)) from None
