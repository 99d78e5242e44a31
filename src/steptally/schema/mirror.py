"""Which URL a directory is mirrored to, and which variables give access to it."""

import os
import re
from pathlib import Path

from steptally.schema.paths import cache_directory

VARIABLE = "STEPTALLY_MIRROR"
FOLDER = ".steptally-mirror"  # Below a run's URL. All its objects are in there.
SCHEMES = ("s3", "gs", "az", "file")

# A path below this folder spells its URL, so adapters can pass it on, to another machine too.
_URL_RUNS = "steptally-by-url"
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_PATH_VARIABLES = ("_FILE", "_PATH", "_APPLICATION_CREDENTIALS", "_SERVICE_ACCOUNT")


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.startswith(tuple(f"{name}://" for name in SCHEMES))


def check_url(url: object, what: str) -> str:
    """Return it with no empty parts. An error does not show it, since it may hold a secret."""
    if not (isinstance(url, str) and is_url(url)):
        raise ValueError(f"{what} must be a string that begins with s3://, gs://, az:// or file://")
    scheme, _, rest = url.partition("://")
    parts = [part for part in rest.split("/") if part]
    if scheme == "file" and not rest.startswith("/"):
        raise ValueError(f"{what} must have an absolute path, as in file:///mnt/runs/a")
    if scheme != "file" and (not re.match(r"[\w.-]+(/|$)", rest) or re.search(r"\?.*=", rest)):
        raise ValueError(
            f"{what} must have the form {scheme}://bucket/path, with no login and no query. "
            "Credentials and endpoints come from the environment."
        )
    if not parts or {".", ".."} & set(parts) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", rest):
        raise ValueError(f'{what} must have a path with no ".", ".." or control character')
    return f"{scheme}://{'/' * (scheme == 'file')}{'/'.join(parts)}"


def local_directory(url: str) -> Path:
    """Return where a run is kept whose `output_dir` is this URL."""
    scheme, _, rest = url.partition("://")
    return Path(cache_directory(), _URL_RUNS, scheme, rest.lstrip("/"))


def implied_url(directory: Path) -> str | None:
    """Return the mirror of a directory that was given none, if it has one.

    The whole path follows the variable's prefix, since any part of it may be what tells runs apart.
    """
    path = Path(os.path.abspath(directory))
    if below := path.as_posix().partition(f"/{_URL_RUNS}/")[2]:
        scheme, _, rest = below.partition("/")
        return check_url(f"{scheme}://{'/' * (scheme == 'file')}{rest}", "output_dir")
    if prefix := os.environ.get(VARIABLE):
        return check_url(f"{prefix}/{'/'.join(path.parts[1:])}", VARIABLE)
    return None


def cloud_environment() -> dict[str, str]:
    """Return the variables from which obstore takes its endpoints and credentials."""
    return {
        # The writer has another working directory.
        name: os.path.abspath(value) if value and name.endswith(_PATH_VARIABLES) else value
        for name, value in os.environ.items()
        if name.startswith(_CLOUD_VARIABLES)
    }
