"""Keeping a report free of secrets, and of host names, command lines and absolute paths."""

import re
import socket
from collections.abc import Iterable
from functools import cache, cached_property
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np

from steptally.analysis.summary import Fields
from steptally.util.masking import MASK, mask_argv, mask_text
from steptally.util.masking.names import CREDENTIAL, PLAIN, is_secret, level_of

_HOST_KEY = re.compile(r"(?i)(.*[/_])?(host|hostname|node_ip|master_addr)")
_FOLDERS = re.compile(
    r"(?:(?<![\w.~/<)\]}*-])|(?<=file://))(?:/|[A-Za-z]:\\+)(?:[\w.@+%=~-]+[/\\]+)+"
)
_BASE64 = re.compile(r"(data:[\w/+]+;base64,)?[A-Za-z0-9+/]{256,}=*")
_TOKENIZERS_SPACES = str.maketrans("Ġ▁Ċ", "  \n")
_MAX_MEAN_TOKEN_CHARS, _MAX_MEAN_PIECE_CHARS = 12, 4
_LEAST_TOKENS = 6
_LEAST_KEY_CHARS = 16
_TOKEN_IDS_KEY = re.compile(r"(?i)(_ids|labels)$")
_LEAST_UNNAMED_IDS = 24
_LEAST_VOCABULARY = 32  # Masks, actions and the numbers of turns stay below it.


class Privacy:
    """With `provenance`, it hides only secrets."""

    def __init__(self, runs: Iterable[str] = (), *, provenance: bool = False) -> None:
        self._runs = set(runs)  # A run that is called `no_auth` names no secret.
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
            "Long lists of integers, such as token ids, are left out. "
            "Other secrets and logged files are unchanged."
        )
        return [masked, kept if self._provenance else hidden]

    def clean(self, value: Any, name: str = "", *, in_row: bool = False) -> Any:
        """Return a copy of data in which every text has been through `hide`."""
        if isinstance(value, str):
            level = level_of(name) if name not in self._runs else PLAIN
            # A weaker name is not enough, since OpenAI's logprobs have each word under `token`.
            is_telling = level >= CREDENTIAL or (in_row and len(value) >= _LEAST_KEY_CHARS)
            return MASK if is_telling and is_secret(level, value) else self.hide(value)
        if isinstance(value, dict):
            names: dict[str, str] = (
                {"value": value["name"]} if isinstance(value.get("name"), str) else {}
            )
            return {
                self.hide(key): self._clean_row(item)
                if key == "row" and not in_row
                else self.clean(item, names.get(key) or key, in_row=in_row)
                for key, item in value.items()
            }
        if not isinstance(value, list | tuple):
            return value
        items = self._hide_across(list(value)) if in_row else value
        return [self.clean(item, name, in_row=in_row) for item in items]

    def _clean_row(self, row: Any) -> Any:
        if self._masks_a_secret_in(row):
            row = self._without_echoes(row)
        return self.clean(row, in_row=True)

    def _masks_a_secret_in(self, value: Any) -> bool:
        return bool(self._of_secrets_alone.clean(value, in_row=True) != value)

    @cached_property
    def _of_secrets_alone(self) -> "Privacy":
        return Privacy(provenance=True)

    def _without_echoes(self, value: Any) -> Any:
        """Leave out the lists that may spell a row's secret, in one of the many forms of tokens.

        Texts and scores stay, and so does a list in which the mask finds the secret itself.
        """
        if isinstance(value, dict):
            return {key: self._without_echoes(item) for key, item in value.items()}
        if not isinstance(value, list) or all(map(_is_text_or_score, value)):
            return value
        if len(value) >= _LEAST_TOKENS and not self._masks_a_secret_in(value):
            return f"[{len(value):,} items are left out, since they may spell a secret]"
        return list(map(self._without_echoes, value))

    def _hide_across(self, items: list[Any]) -> list[Any]:
        """Hide what a list's items say together, as tokens or as a command line."""
        if all(isinstance(item, str) for item in items):
            return self._hide_in_tokens(items) if _are_tokens(items) else mask_argv(items)
        if all(isinstance(item, dict) and isinstance(item.get("token"), str) for item in items):
            tokens = self._hide_in_tokens([item["token"] for item in items])
            return list(map(_with_token, items, tokens))
        return items

    def _hide_in_tokens(self, tokens: list[str]) -> list[str]:
        """Their number stays, since arrays colour them. So do their words, wherever that can be."""
        text = "".join(tokens).translate(_TOKENIZERS_SPACES)
        if (hidden := self.hide(text)) == text:
            return tokens
        words = [re.findall(r"\s*\S+|\s+", each) for each in (text, hidden)]
        old, new, ends = (np.cumsum([0, *map(len, each)]) for each in (*words, tokens))
        if len(old) != len(new):  # One mask took several words, so only both ends still align.
            same = _count_same(*words) + 1
            same_last = _count_same(*(each[same - 1 :][::-1] for each in words)) + 1
            old, new = (np.append(each[:same], each[-same_last:]) for each in (old, new))
        cuts = np.interp(ends[1:-1], old, new).astype(int)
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


def without_token_ids(value: Any, key: str = "") -> Any:
    """Return a copy of logged data without token ids, which no mask reaches but anyone can read."""
    if isinstance(value, dict):
        return {name: without_token_ids(item, name) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    if not all(isinstance(item, int) for item in value):
        return [without_token_ids(item, key) for item in value]
    least = _LEAST_TOKENS if _TOKEN_IDS_KEY.search(key) else _LEAST_UNNAMED_IDS
    may_be_ids = len(value) >= least and max(value) >= _LEAST_VOCABULARY
    return f"[{len(value):,} integers are left out]" if may_be_ids else value


def _is_text_or_score(item: Any) -> bool:
    if isinstance(item, int | float):
        return item < _LEAST_VOCABULARY or item % 1 != 0
    return isinstance(item, str | None)


def _with_token(item: Fields, token: str) -> Fields:
    """A token's bytes, id and alternatives would tell what was hidden, so only its scores stay."""
    if token.translate(_TOKENIZERS_SPACES) != item["token"].translate(_TOKENIZERS_SPACES):
        item = {key: value for key, value in item.items() if isinstance(value, float)}
    return item | {"token": token}


def _count_same(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _are_tokens(texts: list[str]) -> bool:
    """Tokens are many and short, and most tokenizers begin a word's first with a space."""
    has_spaces = any(text[:1].translate(_TOKENIZERS_SPACES).isspace() for text in texts)
    mean_chars = sum(map(len, texts)) / max(len(texts), 1)
    most_chars = _MAX_MEAN_TOKEN_CHARS if has_spaces else _MAX_MEAN_PIECE_CHARS
    return len(texts) >= _LEAST_TOKENS and mean_chars <= most_chars
