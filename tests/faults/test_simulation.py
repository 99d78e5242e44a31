"""A few hundred simulated faults, and proof that the simulation can fail.

`make test-crashes` injects 100,000. To replay a seed: `python -m simulation 1 SEED`, in tests/.
"""

import inspect
import re
import sys
import textwrap

import pytest

from steptally.rundir.directory import Directory
from steptally.rundir.disk import HeldPath
from steptally.rundir.live import LiveFile
from steptally.rundir.unsynced import Unsynced
from steptally.writer.output import Output

from simulation.world import WEIGHTS, World, simulate
from support import TESTS

WRITE = "await self._async_file.write(data)"
EARLY_ENTRY = "self.position = self._backlog[count - 1].batch.end; self._write_ledger()"
BUGS = {
    "no fsync of a log": (LiveFile.sync, "self._file.sync()", "pass"),
    "no fsync of a rewrite": (HeldPath.write_whole, "file.sync()", "pass"),
    "no fsync of directories": (Unsynced.sync, "list(self._paths)", "()"),
    "a ledger entry too early": (Output._append, WRITE, f"{EARLY_ENTRY}; {WRITE}"),
    "no cut after a restart": (LiveFile._go_back, "file.cut(size)", "size = found.st_size"),
    "no look at the manifest": (Directory._read_own_manifest, "!= self.manifest.id", "is None"),
}


def test_every_kind_of_fault_keeps_the_promises():
    done = [simulate(seed) for seed in range(24)]
    assert {kind for faults in done for kind in faults} >= set(WEIGHTS)


def test_a_seed_always_tells_the_same_story():
    def story():
        (world := World(1, 25)).live()
        return [re.sub(r"'id': '\w+'", "", line) for line in world.story]

    assert story() == story() != []


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches(bug, monkeypatch):
    method, right, wrong = BUGS[bug]
    source, module = textwrap.dedent(inspect.getsource(method)), sys.modules[method.__module__]
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), made := {})
    owner, name = method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, made[name])
    with pytest.raises(AssertionError, match=r"Seed \d+ failed"):
        for seed in range(100):
            simulate(seed)


def test_only_the_seam_touches_the_disk():
    calls = re.compile(
        r"\b(os\.(?!fs|urandom|getppid|_exit|register)\w+\(|shutil|(?<![.\w])open\(\w)"
    )
    for folder in ("rundir", "writer"):
        for path in (TESTS.parent / "src/steptally" / folder).rglob("*.py"):
            code = re.sub(r"def open\(", "", path.read_text())
            assert path.name == "disk.py" or not calls.search(code), path
