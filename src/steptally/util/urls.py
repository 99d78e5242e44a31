"""The URLs that alerts are sent to, as a user gives them."""

import os
import re
from collections.abc import Iterable
from typing import Any


def check_notify(notify: Any) -> tuple[str, ...]:
    """Return the URLs, which only apprise can check further. No error may quote one."""
    if notify is None:
        notify = os.environ.get("STEPTALLY_NOTIFY", "")
    if isinstance(notify, str):  # A comma may also be part of a URL.
        notify = filter(None, re.split(r"\s*,\s*(?=[\w+.-]+://)|\s+", notify))
    urls = tuple(notify) if isinstance(notify, Iterable) else (notify,)
    if not all(isinstance(url, str) for url in urls):
        raise TypeError("notify must be a URL or a list of URLs, each a str")
    if not all(url.strip() for url in urls):
        raise ValueError("notify has an empty URL")
    return tuple(dict.fromkeys(url.strip() for url in urls))
