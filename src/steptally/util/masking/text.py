"""Finding names in free text, and the value that belongs to each.

The patterns are compiled on use, since every `import steptally` loads this module.
"""

import re
from collections.abc import Iterator

from steptally.util.masking.names import HINTS, SOME_KEY, SOME_TOKEN, in_doubt, is_secret, level_of
from steptally.util.masking.shapes import MASK, mask_shapes

_NAME = rf"(?<![\w.-])(?=[\w.-]*?(?i:{HINTS}))[\w.-]++"

# What may stand between a name and its value.
_QUOTE = r"\\?[\"']"  # In JSON inside JSON, a quote has a backslash.
_TYPE = r"[\w.]++\[[^=\n]{1,60}\]|(?:str|\w*Str|bytes|int|Any|Final|None)(?: ?\| ?\w++)*+"
_ASSIGNS = (  # `: `, `"] = `, `: str = `, and the dots of a table of arguments.
    rf"(?:{_QUOTE}\]?)?[ \t]*+(?:: *+(?:{_TYPE}) *+=|[:=!]?=>?|:(?!//)|\.{{3,}}+ )[ \t]*+"
)
_AFTER_OPTION = r"(?:[\"'],)? ++(?![\"']?--)"  # `--name x` and `"--name", "x"`
_IN_PAIR = r"[\"'], ?(?:default ?= ?)?(?=b?[\"'][^\"']*+[\"'][)\]])"
_AFTER_SCHEME = r" ++(?:--relogin ++)?(?![-=])|\((?=[\"'])"
_NEARBY = (  # "key provided: x", "token is x", a table's next cell, or the next line.
    r"(?: (?:is|was|[a-z]+ed)\b)?[\s:>|│\"'(-]{1,100}?(?=[\"']?[\w+/.~-]{12,}+=*+(?![\w=]))"
)

# Punctuation is part of a bare value, unless a space, a quote or the next name follows it.
_NEXT_NAME = r"[\w.+~-]++[=:]|(?<=;)(?:[A-Z][A-Za-z]++ ){1,3}[A-Z][A-Za-z]++=\w"
_BARE = rf"(?:[^\s\"'&;,)\]}}]++|[&;,)\]}}]++(?![\s\"'\\]|$|{_NEXT_NAME})|(?<=\w)[\"'](?=\w))*+"
_VALUE = (
    r"""b?(["'])(?P<quoted>(?:\\.|(?!\1)[^\\])*+)|\\"(?P<escaped>(?:(?!\\").)*+)"""
    r"|(?:[\w.]*+(?:\[[^\]]*+\]?|\([^)]*+\)?)|\{[^}]*+\}?"  # A container, a call or a lookup.
    rf"|(?i:basic|bearer|token|bot|api-?key) +)?{_BARE}"
)
# A value that is kept is searched for names again, so only its start is judged: or else
# `key=key=key=...` would take quadratic time.
_JUDGED_CHARS = 200
_CONTEXT_CHARS = 20


def mask_text(text: str) -> str:
    """Mask the secrets inside a URL, a connection string, a command, JSON, a repr or code."""
    masked = _mask_once(text)
    # A value that was kept may read differently once a secret inside it is masked.
    return masked if masked == text else _mask_once(masked)


def _mask_once(text: str) -> str:
    text = mask_shapes(text)
    if not (re.search(r"[\s=:,(]", text) and re.search(HINTS, text.lower())):
        return text  # Most log lines end here, and a config may list a million file names.
    parts, done = [], 0
    for name in re.finditer(_NAME, text):
        if name.start() < done:
            continue
        for level, start in _readings(text, name):
            if is_secret(level, text[slice(*_value_span(text, start, start + _JUDGED_CHARS))]):
                start, end = _value_span(text, start, len(text))
                parts += [text[done:start], MASK]
                done = end
                break
    return "".join([*parts, text[done:]])


def _readings(text: str, found: re.Match[str]) -> Iterator[tuple[int, int]]:
    """Yield how sure it is that a secret follows this name, and where it would start."""
    name, end = found[0], found.end()
    if not (level := level_of(name)):
        return
    before = text[max(found.start() - _CONTEXT_CHARS, 0) : found.start()]
    may_be_prose = name.isalpha() and re.search(r"[\w*] \Z", before)
    if text.startswith("=", end):
        yield level, end + 1
    elif link := re.compile(_ASSIGNS).match(text, end):
        yield in_doubt(level) if may_be_prose else level, link.end()
    elif name.startswith("--") and (link := re.compile(_AFTER_OPTION).match(text, end)):
        yield level, link.end()
    elif re.search(r"[(\[]b?[\"']\Z", before) and (link := re.compile(_IN_PAIR).match(text, end)):
        is_default = not name.isalpha() and re.search(r"\w\(.\Z", before)  # As in `getenv(`.
        yield level if is_default else in_doubt(level), link.end()
    elif re.fullmatch(r"[Bb]earer|Basic|(?:\w+\.)?login", name) and (
        link := re.compile(_AFTER_SCHEME).match(text, end)
    ):
        yield in_doubt(level), link.end()
    if link := re.compile(_NEARBY).match(text, end):
        phrase = "".join(re.findall(r"\w+ \Z", before)) + name  # "API key"
        if max(level, level_of(phrase)) >= SOME_TOKEN:
            yield SOME_KEY, link.end()


def _value_span(text: str, start: int, limit: int) -> tuple[int, int]:
    """Return where the value that begins at `start` lies, without its quotes."""
    value = re.compile(_VALUE).match(text, start, limit)
    assert value  # It may be empty.
    return value.span(value.lastgroup or 0)
