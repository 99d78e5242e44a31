"""Keeping a report free of secrets, and of host names, command lines and absolute paths."""

import re
import socket
from difflib import SequenceMatcher
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from steptally.analysis.summary import Fields
from steptally.util.masking import MASK, mask_text
from steptally.util.masking.names import CREDENTIAL, is_secret, level_of

_HOST_KEY = re.compile(r"(?i)(.*[/_])?(host|hostname|node_ip|master_addr)")
_FOLDERS = re.compile(
    r"(?:(?<![\w.~/<)\]}*-])|(?<=file://))(?:/|[A-Za-z]:\\+)(?:[\w.@+%=~-]+[/\\]+)+"
)
_BASE64 = re.compile(r"(data:[\w/+]+;base64,)?[A-Za-z0-9+/]{256,}=*")
_TOKENIZERS_SPACES = str.maketrans("Ġ▁Ċ", "  \n")
_MAX_MEAN_TOKEN_CHARS = 12


class Privacy:
    """With `provenance`, it hides only secrets."""

    def __init__(self, *, provenance: bool = False) -> None:
        self._provenance = provenance
        self.hide = cache(self._hide)  # Keys and tokens come many times.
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
        if self._provenance:
            return
        named = [value for key, value in record["config"].items() if _HOST_KEY.fullmatch(key)]
        for attempt in record["attempts"]:
            named.append(attempt.pop("host", None))
            attempt |= {"pid": None, "argv": None}
        self._hosts |= {name for name in named if isinstance(name, str)}
        for keys in parts:
            for kind in ("texts", "labels"):
                keys[kind] = [key for key in keys[kind] if not _HOST_KEY.fullmatch(key)]
            self._keys.update(keys["numbers"], keys["texts"], keys["files"], keys["histograms"])

    def notes(self) -> list[str]:
        kept = "Host names, command lines and absolute paths are kept."
        hidden = (
            "Command lines, the names of the runs' own machines and the folders of absolute paths "
            "are left out. Other hosts and URLs are kept."
        )
        masked = (
            f"In texts, secrets with a known shape or a telling name become {MASK}. "
            "Other secrets, token ids and logged files are unchanged."
        )
        return [masked, kept if self._provenance else hidden]

    def clean(self, value: Any, name: str = "", *, in_row: bool = False) -> Any:
        """Return a copy of data in which every text has been through `hide`."""
        if isinstance(value, str):
            # A weaker name would not do, since OpenAI's logprobs have each word under `token`.
            is_named = (level := level_of(name)) >= CREDENTIAL and is_secret(level, value)
            return MASK if is_named else self.hide(value)
        if isinstance(value, dict):
            return {
                self.hide(key): self.clean(item, key, in_row=in_row or key == "row")
                for key, item in value.items()
            }
        if not isinstance(value, list | tuple):
            return value
        if in_row and all(isinstance(item, str) for item in value):
            value = self._hide_across(list(value))
        return [self.clean(item, in_row=in_row) for item in value]

    def _hide_across(self, tokens: list[str]) -> list[str]:
        """Hide what tokens spell together. Their number stays, since arrays colour them."""
        text = "".join(tokens).translate(_TOKENIZERS_SPACES)
        if len(text) > _MAX_MEAN_TOKEN_CHARS * len(tokens) or (hidden := self.hide(text)) == text:
            return tokens
        words = [re.findall(r"\s*\S+|\s+", each) for each in (text, hidden)]
        old, new, ends = (np.cumsum([0, *map(len, each)]) for each in (*words, tokens))
        edits = SequenceMatcher(None, words[0], words[1]).get_opcodes()
        anchors = [(0, 0), *((old[before], new[after]) for _, _, before, _, after in edits)]
        cuts = np.interp(ends[1:-1], *np.transpose(anchors)).astype(int)
        return [hidden[start:end] for start, end in pairwise([0, *cuts, len(hidden)])]

    def _hide(self, text: str) -> str:
        """Equal texts stay equal, so a run whose name has its host is still found by it."""
        if _BASE64.fullmatch(text):  # A picture within a message has slashes, but no path.
            return text
        text = mask_text(text)
        if self._provenance:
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
