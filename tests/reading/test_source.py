"""Runs are read through one seam, so a source that lists, stats and reads ranges serves all."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from steptally import EventStorage, open_runs
from steptally.cli import steptally
from steptally.util import source

FIXTURES = Path(__file__).parents[1] / "fixtures"


class InMemory:
    """Holds files by their paths, as a bucket does. It has no folders of its own."""

    def __init__(self, top):
        paths = [path for path in top.rglob("*") if path.is_file()]
        self.files = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    def list(self, folder):
        below = [path.relative_to(folder).parts for path in self.files if folder in path.parents]
        files = [parts[0] for parts in below if len(parts) == 1]
        return source.Listing(files, list({parts[0] for parts in below if parts[1:]}))

    def stat(self, path):
        if path in self.files:
            data, modified_ns = self.files[path]
            return source.Stat(True, False, len(data), modified_ns, hash(data))
        if any(self.list(path)):
            return source.Stat(is_folder=True)
        raise FileNotFoundError(path)

    def open(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return Range(self.stat(path), self.files[path][0])


class Range:
    def __init__(self, stat, data):
        self.stat, self.data = stat, data

    def read(self, offset, count):
        return self.data[offset : offset + count]

    def close(self):
        pass


def everything(top):
    found = [
        (run.path, run.config, run.summary, run.status, run.attempts, run.shards, [*run.rows()])
        for run in open_runs(top)
    ]
    for command in (["compare", "--json"], ["plot"], ["ls", "--json"]):
        result = CliRunner().invoke(steptally, [*command, str(top)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        found.append(result.stdout)
    return repr([*found[:-1], [listing["keys"] for listing in json.loads(found[-1])]])


@pytest.mark.filterwarnings("ignore::steptally.SteptallyWarning")
def test_runs_read_the_same_from_another_source(tmp_path, monkeypatch):
    top = tmp_path / "runs"
    for name, shard in (("a", None), ("b", 0), ("b", 1)):
        with EventStorage(top / name, shard=shard, config={"lr": name}) as storage:
            storage.log_batch({"loss": [1 / step for step in range(1, 6000)]})
            storage.stream("episodes").log({"return": 1.0, "text": "long " * 50})
            storage.summary["best"] = 0.5
    for fixtures in ("golden", "wandb"):
        shutil.copytree(FIXTURES / fixtures, top / fixtures)
    on_disk = everything(top)
    monkeypatch.setitem(source.MOUNTS, top, InMemory(top))
    shutil.rmtree(top)
    assert everything(top) == on_disk
