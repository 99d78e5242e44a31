"""The URLs that alerts are sent to, as a user gives them."""

import os
import re
from collections.abc import Iterable
from typing import Any

_NEXT_URL = r"(?=[\w+.-]+://)"

_given: set[str] = set()  # To any storage or adapter of this process.


def check_notify(notify: Any) -> tuple[str, ...]:
    """Return the URLs, which only apprise can check further. No error may quote one."""
    if notify is None:
        notify = _of_the_environment()
    elif isinstance(notify, str):
        notify = _split(notify)
    urls = tuple(notify) if isinstance(notify, Iterable) else (notify,)
    if not all(isinstance(url, str) for url in urls):
        raise TypeError("notify must be a URL or a list of URLs, each a str")
    if not all(url.strip() for url in urls):
        raise ValueError("notify has an empty URL")
    # Left as one, two URLs would post the second to the first's server.
    apart = (url for item in urls for url in re.split(rf"[\s,]+{_NEXT_URL}", item.strip()) if url)
    _given.update(urls := tuple(dict.fromkeys(apart)))
    return urls


def known_urls() -> list[str]:
    """Return those to mask, the longest first. The variable's are secrets even if none is used."""
    urls = [url for url in _given.union(_of_the_environment()) if re.search("://.", url)]
    return sorted(urls, key=len, reverse=True)


def _of_the_environment() -> list[str]:
    return _split(os.environ.get("STEPTALLY_NOTIFY", ""))


def _split(text: str) -> list[str]:
    """A comma may also be part of a URL."""
    return [url for url in re.split(rf"\s*,\s*{_NEXT_URL}|\s+", text) if url]
