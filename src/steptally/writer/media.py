"""From a recipe to the value that sinks take, and what to tell the user about it. No I/O."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from steptally.formats.media.values import Audio, Histogram, Image, MediaFile, Tensor, Text
from steptally.schema.layout import PRIVATE_DIR, STEP, TIME, Row

Files = dict[str, bytes]

_FILE_CLASSES: dict[str, type[MediaFile]] = {
    "png": Image,
    "jpg": Image,
    "gif": Image,
    "wav": Audio,
    "npy": Tensor,
}
_KINDS: dict[type, str] = {
    Text: "text",
    MediaFile: "a file",
    Image: "an image",
    Audio: "audio",
    Tensor: "a tensor",
    Histogram: "a histogram",
}
_PLAIN = "a plain value"
_MAX_KEYS = 1 << 14


@dataclass(slots=True)
class KeyUsage:
    """How some rows of one stream use their keys."""

    plain: set[str] = field(default_factory=set)
    media: set[tuple[str, str, str]] = field(default_factory=set)  # A column or tag, its key, kind.
    warnings: dict[str, str] = field(default_factory=dict)  # By key.

    def __or__(self, later: "KeyUsage") -> "KeyUsage":
        return KeyUsage(
            self.plain | later.plain, self.media | later.media, later.warnings | self.warnings
        )


class KeyWarnings:
    """Finds what to warn of in a run, once for each key. It remembers only so many keys."""

    def __init__(self) -> None:
        self._plain: dict[str, set[str]] = defaultdict(set)  # By stream.
        self._media: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        self._said: set[tuple[str, str, bool]] = set()
        self._room = _MAX_KEYS

    def review(self, stream: str, usage: KeyUsage) -> Iterator[str]:
        plain, media = self._plain[stream], self._media[stream]
        if usage.plain <= plain and not (usage.media or usage.warnings):
            return
        clashes = [(name, *media[name], _PLAIN) for name in sorted(media.keys() & usage.plain)]
        if self._room > 0 and (new := usage.plain - plain):
            plain |= new
            self._room -= len(new)
        for name, key, kind in sorted(usage.media):
            if self._room > 0 and name not in media:
                media[name] = key, kind
                self._room -= 1
            other = _PLAIN if name in plain else media.get(name, (key, kind))[1]
            clashes += [(name, key, kind, other)] if other != kind else []
        for name, key, kind, other in clashes:
            yield from self._once(
                (stream, key, True),
                f"{kind} and {other} both write {name!r}. Both are kept, but TensorBoard shows one "
                "kind for a key, and a table mixes them. Give each a key of its own",
            )
        for key, text in usage.warnings.items():
            yield from self._once((stream, key, False), text)

    def _once(self, subject: tuple[str, str, bool], text: str) -> Iterator[str]:
        if subject not in self._said and len(self._said) < _MAX_KEYS:
            self._said.add(subject)
            stream, key, _ = subject
            yield f"{key!r}{f' in {stream!r}' if stream else ''}: {text}. This is said once."


def make(key: str, order: Sequence[Any], stamps: Row, files: Files, usage: KeyUsage) -> Any:
    """Return a row's media value. `order` is the folder for its file, and then its recipe."""
    folder, *recipe = order
    value: Any
    try:
        match recipe if recipe[0] in ("text", "binned", "file") else _codecs().finish(recipe):
            case "text", text, tag_suffix:
                value = Text(text)
                value.tag_suffix = tag_suffix
                names = [key + tag_suffix]
            case "binned", fields, count, sum_squares:
                value = Histogram(fields)
                value.count, value.sum_squares = count, sum_squares
                names = [key, *[f"{key}/{name}" for name in fields]]
            case "file", extension, content, sizes, warning:
                # The same on a replay, and different for another record of the same key and step.
                checksum = zlib.crc32(content, zlib.crc32(f"{key} {stamps[TIME]!r}".encode()))
                path = f"{folder}/step_{stamps[STEP]}_{checksum:08x}.{extension}"
                value = _FILE_CLASSES.get(extension, MediaFile)(path)
                files[path] = value.content = content
                value.sizes, names = sizes, [key]
                if isinstance(value, Tensor):
                    value.array = recipe[1]
                if warning:
                    usage.warnings.setdefault(key, warning)
    except MemoryError:
        raise
    except Exception as error:
        usage.warnings[key] = f"it could not be encoded ({error!r:.200}). Its row names its array"
        return with_arrays_aside(recipe, stamps[STEP], files)
    usage.media.update([(name, key, _KINDS[type(value)]) for name in names])
    return value


def with_arrays_aside(value: Any, step: int, files: Files) -> Any:
    """Return the value with the path of a file in the place of each array."""
    if isinstance(value, dict):
        return {key: with_arrays_aside(item, step, files) for key, item in value.items()}
    if isinstance(value, list):
        return [with_arrays_aside(item, step, files) for item in value]
    if isinstance(value, bytes):
        content, extension = value, "bin"
    elif hasattr(value, "dtype"):
        content, extension = _codecs().encode_npy(value), "npy"
    else:
        return value
    path = f"{PRIVATE_DIR}/rejected/step_{step}_{zlib.crc32(content):08x}.{extension}"
    files[path] = content
    return path


def _codecs() -> Any:
    """Load the codecs late: they import numpy, which a writer of scalars does without."""
    from steptally.formats.media import codecs

    return codecs
