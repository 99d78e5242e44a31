"""Find a run's configuration: ours, or what another tool left beside its log."""

from pathlib import Path
from typing import Any

from steptally.errors import ReadError
from steptally.layout import CONFIG, CONFIG_STREAM, MANIFEST
from steptally.reading.changes import read_changes
from steptally.reading.cursor import unreadable
from steptally.reading.events.parser import Events, is_event_file_name
from steptally.reading.folders import Place
from steptally.reading.jsonl import is_too_deep, parse_json
from steptally.reading.logfile import FileReader
from steptally.reading.records import Row
from steptally.reading.text import BOM, decode
from steptally.sinks.cells import restore_nonfinite

_NAMES = (CONFIG, "params.json", "hparams.yaml", "args.yaml", "config.yaml")
_MAX_YAML_VALUES = 1_000_000


def read_config(place: Place) -> Row:
    return _first_config(place) | read_changes(place.directory, CONFIG_STREAM)


def _first_config(place: Place) -> Row:
    for name in _NAMES:
        if (path := place.directory / name).is_file():
            return _load(path)
    hparams: Row = {}
    for log in place.logs():
        if is_event_file_name(log.path.name):
            reader = FileReader(log, quiet=True)
            for _ in reader.records(final=True):
                pass
            if isinstance(reader.parser, Events):
                hparams |= reader.parser.schema.summaries.hparams
    return hparams


def _load(path: Path) -> Row:
    try:
        data, is_own = path.read_bytes(), path.name == CONFIG and (path.parent / MANIFEST).exists()
        text = data.decode().removeprefix(BOM) if is_own else decode(data, path)
        config = parse_json(text) if path.suffix == ".json" else _parse_yaml(text)
        if not isinstance(config, dict) or is_too_deep(config):
            raise ValueError("it is not a mapping, or is nested too deeply")
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise ReadError(
            f"{path} is not a config: {error}. The metrics can still be read."
        ) from None
    return restore_nonfinite(config)


def _parse_yaml(text: str) -> Any:
    """Build plain values only: Lightning tags Python objects, and none of them is constructed."""
    import yaml

    scalars = yaml.SafeLoader("")
    values_left = _MAX_YAML_VALUES  # Aliases can multiply a small file without end.

    def plain(node: yaml.Node) -> Any:
        nonlocal values_left
        if (values_left := values_left - 1) < 0:
            raise ValueError(f"it holds over {_MAX_YAML_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            return {str(plain(key)): plain(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        is_typed = node.tag in {f"tag:yaml.org,2002:{t}" for t in ("null", "bool", "int", "float")}
        return scalars.construct_object(node) if is_typed else node.value

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return {} if root is None else plain(root)
    except (yaml.YAMLError, LookupError) as error:
        raise ValueError(" ".join(str(error).split())) from None
