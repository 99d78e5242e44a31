"""The one seam to object stores: create, get, list and delete, with errors that hold no secret."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

from steptally.errors import MirrorError
from steptally.schema.mirror import cloud_environment
from steptally.util.background import in_background
from steptally.util.masking import MASK

T = TypeVar("T")

_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|SAS")
_REQUESTS_AT_ONCE = 6
# A writer has its own, endless retries. These only smooth over a hiccup, so that errors come soon.
_RETRIES = {"max_retries": 4, "retry_timeout": timedelta(seconds=20)}

_processes: set[int] = set()  # Those that have made a request, which starts obstore's threads.


class MissingError(MirrorError):
    """There is no such object."""


class Bucket:
    """The objects below a URL, which `check_url` has passed. Every failure is a MirrorError."""

    def __init__(self, url: str) -> None:
        self.url = url
        scheme, _, rest = url.partition("://")
        name, _, self._prefix = rest.partition("/")
        with self._asking():
            self._store = _connect(scheme, name, tuple(cloud_environment().items()))

    def create(self, name: str, content: bytes) -> bool:
        """Put an object whole, unless there is one. Say whether there was none."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        # Azure may refuse with a 412, which obstore passes on as it is.
        with self._asking(), suppress(AlreadyExistsError, PreconditionError):
            self._store.put(self._key(name), content, mode="create")
            return True
        return False

    def get(self, name: str, start: int = 0, count: int | None = None) -> bytes:
        with self._asking(name):
            if count is None:
                return bytes(self._store.get(self._key(name)).bytes())
            return bytes(self._store.get_range(self._key(name), start=start, length=count))

    def list(self, folder: str = "") -> tuple[list[str], list[str]]:
        """Return the names of a folder's objects, and of its folders, from all pages."""
        with self._asking():
            found = self._store.list_with_delimiter(self._key(folder) or None)
        paths = [entry["path"] for entry in found["objects"]], found["common_prefixes"]
        objects, folders = ([path.rpartition("/")[2] for path in each] for each in paths)
        return objects, folders

    def delete(self, name: str) -> None:
        with suppress(MissingError), self._asking(name):
            self._store.delete(self._key(name))

    def each(self, request: Callable[[T], object], items: Iterable[T]) -> None:
        """Make several requests at a time. An executor would refuse to, in `atexit`."""
        waiting = list(items)[::-1]

        def work() -> None:
            while True:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                try:
                    request(item)
                except BaseException:
                    waiting.clear()
                    raise

        helpers = [in_background(work) for _ in range(min(len(waiting), _REQUESTS_AT_ONCE) - 1)]
        try:
            work()
        finally:
            for helper in helpers:
                helper.wait()
        for helper in helpers:
            helper.result()

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    @contextmanager
    def _asking(self, name: str | None = None) -> Iterator[None]:
        if _processes - {os.getpid()}:
            raise MirrorError(
                f"{self.url} cannot be reached from a fork of a process that has used a bucket, "
                'since obstore would hang. Start this process with "spawn"'
            )
        _processes.add(os.getpid())
        try:
            yield
        except ImportError as error:
            raise MirrorError(
                f'{self.url} needs the extra "mirror": pip install ".[mirror]" in a steptally clone'
            ) from error
        except Exception as error:
            if name and isinstance(error, FileNotFoundError):
                raise MissingError(f"{self.url}/{name} is missing") from None
            raise MirrorError(f"{self.url}: {_describe(error)}") from None


def use_environment(callers: dict[str, str]) -> None:
    """Take on the caller's variables, which it may have changed since it started this process."""
    ours = cloud_environment()
    for name in ours.keys() - callers.keys():
        del os.environ[name]
    os.environ.update(callers.items() - ours.items())


@lru_cache(maxsize=16)
def _connect(scheme: str, name: str, variables: object) -> Any:
    """Runs share a client, with its connections and tokens, until the `variables` change."""
    from obstore import store

    if scheme == "file":
        return store.LocalStore()
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    # Any client option here would hide those of the environment, such as AWS_ALLOW_HTTP.
    return kind(name, retry_config=_RETRIES)


def _describe(error: Exception) -> str:
    """Keep the cause. A store's answer may quote the signed request, and a URL may hold a token."""
    text = str(error).split("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.split(r"<\?xml|<Error", text)[0] + (code[1] if code else "")
    text = re.sub(r"\?\S+", "", re.sub(r"//[^/\s]*@", "//", text))
    for name, value in cloud_environment().items():
        if _SECRET_VARIABLE.search(name) and len(value) > 5:
            text = text.replace(value, MASK)
    return " ".join(text.split())[:600].rstrip(".")
