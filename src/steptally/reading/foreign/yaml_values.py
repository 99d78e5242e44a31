"""Parse YAML into plain values. Lightning tags Python objects: none is imported or constructed."""

import posixpath
import re
from base64 import b64decode
from typing import Any

import yaml

_MAX_VALUES = 1_000_000
_MAX_CHARS = 16 << 20
_TAG = "tag:yaml.org,2002:"
_NUMPY_CODE = re.compile(r"[biuf][1248]")


def parse_yaml(text: str) -> Any:
    """Raise ValueError or RecursionError."""
    try:
        _check_size(0, len(text))
        if (root := yaml.compose(text, yaml.SafeLoader)) is None:
            return {}
        _check_size(*_size(root, {}))
        return _plain(root, yaml.SafeLoader(""))
    except (yaml.YAMLError, LookupError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _check_size(values: int, chars: int) -> None:
    if values > _MAX_VALUES or chars > _MAX_CHARS:
        raise ValueError(f"it holds over {_MAX_VALUES:,} values or {_MAX_CHARS >> 20} MiB of text")


def _size(node: yaml.Node, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Count its values and characters, each alias in full: they can multiply a small file."""
    if isinstance(node, yaml.ScalarNode):
        return 1, len(node.value) + len(node.tag.removeprefix(_TAG))
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        sizes = [_size(child, known) for child in children]
        known[id(node)] = 1 + sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    return known[id(node)]


def _plain(node: yaml.Node, loader: yaml.SafeLoader) -> Any:
    kind, _, name = node.tag.removeprefix(_TAG).partition(":")
    value: Any = node.value
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)  # `<<: *defaults`
        value = {str(_plain(key, loader)): _plain(item, loader) for key, item in node.value}
    elif isinstance(node, yaml.SequenceNode):
        value = [_plain(item, loader) for item in node.value]
    elif kind in ("null", "bool", "int", "float"):
        value = loader.construct_object(node)
    if kind in ("python/name", "python/module"):
        return name
    if kind.startswith("python/object/"):
        try:
            return _object_value(name, value)
        except (LookupError, TypeError, ValueError):
            return value
    return list(value) if kind == "set" else value


def _object_value(maker: str, parts: Any) -> Any:
    """Say what an object stands for, from the parts that pickle would make it of."""
    if maker.startswith("pathlib."):
        return posixpath.join(*parts or ".")
    if maker == "collections.OrderedDict":
        return {str(key): value for key, value in parts[0]}
    if maker.endswith("multiarray.scalar"):
        return _numbers(parts[0], parts[1], ())
    if maker.endswith("multiarray._reconstruct"):
        _, shape, dtype, is_fortran, data = parts["state"]
        return _numbers(dtype, data, shape, "F" if is_fortran else "C")
    if isinstance(parts, dict):
        return parts.get("dictitems", parts.get("listitems", parts))
    return parts[0] if len(parts) == 1 else parts  # Such as an enum's value, or a device's name.


def _numbers(dtype: Any, data: str, shape: Any, order: Any = "C") -> Any:
    import numpy as np

    code, byte_order = dtype["args"][0], ">" if dtype["state"][1] == ">" else "<"
    if not _NUMPY_CODE.fullmatch(code) or 0 in shape[1:]:
        raise ValueError(f"not numbers: {code}")
    return np.frombuffer(b64decode(data), byte_order + code).reshape(shape, order=order).tolist()
