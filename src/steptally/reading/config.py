"""Find a run's configuration: ours, or what another tool left beside its log."""

import json
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.cursor import read_head, unreadable
from steptally.formats.events.parser import Events, is_event_file_name
from steptally.formats.jsonl.parser import is_too_deep
from steptally.formats.spelling import restore_nonfinite
from steptally.formats.text import decode
from steptally.reading.changes import read_changes
from steptally.reading.folders import Place
from steptally.reading.foreign.wandb_state import read_wandb_config, unwrap_config
from steptally.reading.logfile import FileReader
from steptally.schema.layout import CONFIG, CONFIG_STREAM, Row

_NAMES = (CONFIG, "params.json", "hparams.yaml", "args.yaml", "config.yaml", "params.yaml")


def read_config(place: Place) -> Row:
    return _first_config(place) | read_changes(place.directory, CONFIG_STREAM)


def _first_config(place: Place) -> Row:
    if files := place.wandb_files():
        return read_wandb_config(files)
    for name in _NAMES:
        if (path := place.directory / name).is_file():
            return _load(path)
    if (place.directory / "meta.yaml").is_file() and (place.directory / "params").is_dir():
        return _mlflow_params(place.directory / "params")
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
        data = path.read_bytes()
        if path.suffix == ".json":
            config = json.loads(data)  # orjson would round a seed of more than 64 bits.
        else:
            from steptally.reading.foreign.yaml_values import parse_yaml  # Most runs have no YAML.

            config = parse_yaml(decode(data, path))
        if not isinstance(config, dict) or is_too_deep(config):
            raise ValueError("it is not a mapping, or is nested too deeply")
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise ReadError(
            f"{path} is not a config: {error}. The metrics can still be read."
        ) from None
    return restore_nonfinite(unwrap_config(config) if path.suffix == ".yaml" else config)


def _mlflow_params(top: Path) -> Row:
    paths = sorted(path for path in top.rglob("*") if path.is_file())
    return {p.relative_to(top).as_posix(): decode(read_head(p, 1 << 16), p) for p in paths}
