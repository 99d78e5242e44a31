"""Keeping a report free of host names, command lines and absolute paths."""

import re
import socket
from functools import cached_property
from pathlib import Path

from steptally.analysis.summary import Fields

_HOST_KEY = re.compile(r"(?i)(.*[/_])?(host|hostname|node_ip|master_addr)")
_FOLDERS = re.compile(
    r"(?:(?<![\w.~/<)\]}*-])|(?<=file://))(?:/|[A-Za-z]:\\+)(?:[\w.@+%=~-]+[/\\]+)+"
)
_BASE64 = re.compile(r"(data:[\w/+]+;base64,)?[A-Za-z0-9+/]{256,}=*")


class Privacy:
    def __init__(self) -> None:
        self._hosts = {socket.gethostname()}
        self._keys: set[str] = set()
        self._folders: list[str] = []

    def learn_folders(self, paths: list[Path], top: Path) -> None:
        """Runs are named from `top`. Where that is `/` or `/home`, a name is an absolute path."""
        if len(top.parts) <= 2:
            above = {path.parent.relative_to(top) for path in paths if top in path.parent.parents}
            self._folders = sorted((each.as_posix() for each in above), reverse=True)

    def strip(self, record: Fields, parts: list[Fields]) -> None:
        """Take the provenance out of a run's record, and learn the names of its hosts."""
        named = [value for key, value in record["config"].items() if _HOST_KEY.fullmatch(key)]
        for attempt in record["attempts"]:
            named.append(attempt.pop("host", None))
            attempt |= {"pid": None, "argv": None}
        self._hosts |= {name for name in named if isinstance(name, str)}
        for keys in parts:
            keys["texts"] = [key for key in keys["texts"] if not _HOST_KEY.fullmatch(key)]
            self._keys.update(keys["numbers"], keys["texts"], keys["files"], keys["histograms"])

    def hide(self, text: str) -> str:
        """Equal texts stay equal, so a run whose name has its host is still found by it."""
        if _BASE64.fullmatch(text):  # A picture within a message has slashes, but no path.
            return text
        text = text if text in self._keys else _FOLDERS.sub("…/", text)  # A key is no path.
        for number, folder in enumerate(self._folders, 1):
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}/", f"[folder{number}]/", text)
        return self._pattern.sub(lambda match: f"[host{match.lastindex}]", text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        short = {host.partition(".")[0] for host in self._hosts}
        names = [name for name in self._hosts | short if re.search(r"[a-zA-Z.]", name)]
        choices = [f"({re.escape(name)})" for name in sorted(names, key=lambda n: (-len(n), n))]
        return re.compile(rf"(?<![^\W_])(?:{'|'.join(choices) or '(?!)'})(?![^\W_])")
