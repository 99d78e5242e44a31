"""What gets logged. Rows are seeded, and made before any clock starts."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any, Literal

import numpy as np

Row = dict[str, Any]

BURST = 2000
SCOPE = "train"
_NEW_KEYS = 100
_MESSAGE_CHARACTERS = 5000
_CHAT_TURNS = (6, 48, 12, 36, 24)  # From 30 to 250 KB.
_TURN_CHARACTERS = {"system": 1000, "user": 3000, "assistant": 16_000, "tool": 4000}
_TOKENS = 6000
_VOCABULARY = 150_000

# Shared, so that each slice has new values and new sets of sparse keys.
_random = random.Random(0)
_draw = _random.random


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[int], list[Row]]
    kind: Literal["scalars", "rollouts", "images"] = "scalars"


def repeat(rows: list[Row], count: int) -> list[Row]:
    return (rows * (count // len(rows) + 1))[:count]


def floats(
    key_count: int, count: int, number: Callable[[float], Any] = float, prefix: str = ""
) -> list[Row]:
    keys = _keys(key_count, prefix)
    return repeat([{key: number(_draw()) for key in keys} for _ in range(min(count, BURST))], count)


@cache
def _keys(count: int, prefix: str = "") -> list[str]:
    """The same objects every time, as the literals in a training loop are."""
    return [sys.intern(f"{prefix}metric_{index}") for index in range(count)]


def _nested(count: int) -> list[Row]:
    halves = zip(floats(5, count), floats(5, count), strict=True)
    return [{"train": train, "eval": evaluation} for train, evaluation in halves]


def _sparse(count: int) -> list[Row]:
    """Ten of a thousand keys, drawn anew for each row."""
    return [{key: _draw() for key in _random.sample(_keys(1000), 10)} for _ in range(count)]


def _formatted(count: int) -> list[Row]:
    """Equal keys, but new objects in every row."""
    return [{f"metric_{index}": _draw() for index in range(10)} for _ in range(count)]


def _with_text(count: int) -> list[Row]:
    return [row | {"phase": _random.choice(("train", "eval"))} for row in floats(10, count)]


def _changing(count: int) -> list[Row]:
    """A window of ten keys that slides, so that new columns keep appearing until the end."""
    keys = _keys(_NEW_KEYS + 10)
    starts = [index * _NEW_KEYS // count for index in range(count)]
    return [{key: _draw() for key in keys[start : start + 10]} for start in starts]


def _rollouts(count: int) -> list[Row]:
    """Two float32 arrays, 250 KB in all."""
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return repeat([{"states": draw((1250, 49)), "rewards": draw(1250)} for _ in range(8)], count)


def _real_rollouts(count: int) -> list[Row]:
    """Four messages of 24 KB in all, with an id and a log-probability for each token.

    Ids follow Zipf's law. Most tokens are likely, and a sixth are within 1e-4 of certain.
    """
    generator = np.random.default_rng(_random.getrandbits(32))
    return [
        {
            "prompt_id": index // 8,
            "reward": _draw(),
            "messages": [
                {"role": role, "content": _passage(_manual(), size)}
                for role, size in _TURN_CHARACTERS.items()
            ],
            "token_ids": (_VOCABULARY ** generator.random(_TOKENS)).astype(np.int64),
            "logprobs": -generator.gamma(0.2, 2, _TOKENS).astype(np.float32),
        }
        for index in range(count)
    ]


@cache
def _manual() -> str:
    """Python's language reference: prose and code, with newlines, quotes and some non-ASCII."""
    return "\n".join(topics.values())


def _chats(count: int, passage: Callable[[int], str]) -> list[Row]:
    """New strings in every row: Python keeps a string's UTF-8 once somebody has asked for it."""
    rows = []
    for index in range(count):
        turns = _CHAT_TURNS[index % len(_CHAT_TURNS)]
        messages = [
            {"role": ("user", "assistant")[turn % 2], "content": passage(turn)}
            for turn in range(turns)
        ]
        rows.append({"reward": _draw(), "messages": messages})
    return rows


def _english(turn: int) -> str:
    return _passage(_prose(is_ascii=turn % 4 != 3))


def _cyrillic(turn: int) -> str:
    return _passage(_cyrillic_prose())


def _passage(text: str, size: int = _MESSAGE_CHARACTERS) -> str:
    start = _random.randrange(len(text) - size)
    return text[start : start + size]


@cache
def _prose(is_ascii: bool) -> str:
    """Words, of which about one in fifteen holds something that JSON must escape."""
    plain = "so the answer is that we first compute each value, then check it against x = 42."
    words = plain.split() * 4 + ['"quoted"', "done.\n", "\n\n", "\\frac{a}{b}", "\n\treturn"]
    if not is_ascii:
        words += ["naïve", "≤", "答案"]
    return " ".join(_random.choices(words, k=50_000))


@cache
def _cyrillic_prose() -> str:
    first = ord("\N{CYRILLIC SMALL LETTER A}")
    return _prose(True).translate({ord("a") + letter: first + letter for letter in range(26)})


def _images(count: int) -> list[Row]:
    """512 by 512 gradients with grain: like a photograph, neither flat nor incompressible."""
    generator = np.random.default_rng(0)
    y, x = np.mgrid[:512, :512]
    smooth = np.stack([x, y, (x + y) // 2], axis=-1) * 0.45
    frames = [(smooth + generator.integers(0, 8, smooth.shape)).astype(np.uint8) for _ in range(8)]
    return repeat([{"frame": frame} for frame in frames], count)


ONE_FLOAT = Workload("1 float", partial(floats, 1))
# A loop reuses the memory of its last row. At this cost, where a row lies decides a tenth of it.
ONE_FLOAT_AT_HAND = Workload("1 float", lambda count: repeat(floats(1, min(count, 250)), count))
TEN_FLOATS = Workload("10 floats", partial(floats, 10))
WIDE = Workload("200 floats", partial(floats, 200))
NUMPY_SCALARS = Workload("10 np.float32", partial(floats, 10, number=np.float32))
NESTED = Workload("nested", _nested)
PREFIXED = Workload("10 prefixed floats", partial(floats, 10, prefix=f"{SCOPE}/"))
SPARSE = Workload("sparse keys", _sparse)
FORMATTED = Workload("f-string keys", _formatted)
WITH_TEXT = Workload("a short string", _with_text)
CHANGING = Workload("changing keys", _changing)
REAL_ROLLOUTS = Workload("real rollouts", _real_rollouts, "rollouts")
ROLLOUTS = Workload("arrays", _rollouts, "rollouts")
CHATS = Workload("chats", partial(_chats, passage=_english), "rollouts")
CYRILLIC = Workload("Cyrillic chats", partial(_chats, passage=_cyrillic), "rollouts")
IMAGES = Workload("images", _images, "images")
