"""A few hundred simulated faults, and proof that the simulation can fail.

`make test-crashes` injects 100,000. To replay a seed: `python -m simulation 1 SEED`, in tests/.
"""

import inspect
import re
import sys
import textwrap
from pathlib import PurePath

import pytest

from steptally.rundir.directory import Directory
from steptally.rundir.live import LiveFile
from steptally.rundir.unsynced import Unsynced
from steptally.util.disk import HeldPath
from steptally.writer.output import Output

from simulation.judge import FORMATS, STREAMS
from simulation.system import apply
from simulation.world import WEIGHTS, World, simulate
from support import TESTS

WRITE = "await self._async_file.writelines(parts)"
EARLY_ENTRY = "self.position = last.batch.end; self._write_ledger()"
BUGS = {
    "no fsync of a log": (LiveFile.sync, "self._file.sync()", "pass"),
    "no fsync of a rewrite": (HeldPath.write_whole, "file.sync()", "pass"),
    "no fsync of directories": (Unsynced.sync, "list(self._paths)", "()"),
    "a ledger entry too early": (Output._append, WRITE, f"{EARLY_ENTRY}; {WRITE}"),
    "no cut after a restart": (LiveFile._go_back, "file.cut(size)", "size = found.st_size"),
    "no look at the manifest": (Directory._read_own_manifest, "!= self.manifest.id", "is None"),
}
RARE_BUGS = {
    "a file not written again": (HeldPath.sync, "self.sync(write_again=True)", "pass"),
    "a log not written again": (LiveFile.sync, "self._write_unsynced_again()  # At", "pass  #"),
    "no fsync of the manifest's folder": (Directory._move_in, "home.sync()", "pass"),
}


def test_every_kind_of_fault_keeps_the_promises():
    done = [simulate(seed) for seed in range(24)]
    assert {kind for faults in done for kind in faults} >= set(WEIGHTS)


def test_a_seed_always_tells_the_same_story():
    def story():
        (world := World(1, 25)).live()
        return [re.sub(r"'id': '\w+'", "", line) for line in world.story]

    assert story() == story() != []


class FailingFsyncs(World):
    """Checks after each job for what only a rare power loss, sessions later, would bring out."""

    def __init__(self, seed):
        super().__init__(seed, 25)
        self.risks = set()
        self._fsyncs_to_spare = seed  # So each of the first open's fails in some world.
        private = PurePath(self.home, STREAMS[1], ".steptally")
        for folder in [*reversed(private.parents[:-1]), private]:
            self.system.mkdir(folder)  # As left by a process that died before its fsync.

    def _arm(self):
        pass

    def _on_call(self, call):
        is_spared = self._is_calm or not self._faults_left or self.system.process == "caller"
        if call != "fsync" or is_spared:
            return None
        if self._fsyncs_to_spare:
            self._fsyncs_to_spare -= 1
            return None
        self._fault, self._fsyncs_to_spare = "failed call", self.chance.randint(1, 20)
        self._note_fault("at fsync")
        return "fail"

    def _start_job(self, job):
        super()._start_job(lambda: (job(), self._look()))

    def _look(self):
        for node in self.system.nodes():
            after_an_fsync = bytearray(node.synced_data)
            for change in node.unsynced:
                apply(after_an_fsync, *change)
            if after_an_fsync != node.data:
                self.risks.add("bytes that no fsync would save")
            if FORMATS[0] in node.entries and ".steptally" in {*node.entries} - {
                *node.synced_entries
            }:
                self.risks.add("a log that could outlast its manifest")


def risks_after_failed_fsyncs():
    risks = set()
    for seed in range(12):
        (world := FailingFsyncs(seed)).live()
        risks |= world.risks
    return risks


@pytest.mark.slow
def test_a_failed_fsync_leaves_nothing_for_a_later_power_loss():
    assert risks_after_failed_fsyncs() == set()


@pytest.mark.slow
@pytest.mark.parametrize("bug", RARE_BUGS)
def test_it_catches_the_rare(bug, monkeypatch):
    plant(monkeypatch, *RARE_BUGS[bug])
    assert len(risks_after_failed_fsyncs()) == 1


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches(bug, monkeypatch):
    plant(monkeypatch, *BUGS[bug])
    with pytest.raises(AssertionError, match=r"Seed \d+ failed"):
        for seed in range(100):
            simulate(seed)


def plant(monkeypatch, method, right, wrong):
    source, module = textwrap.dedent(inspect.getsource(method)), sys.modules[method.__module__]
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), made := {})
    owner, name = method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, made[name])


def test_only_the_seam_touches_the_disk():
    calls = re.compile(
        r"\b(os\.(?!fs|urandom|getppid|_exit|register)\w+\(|shutil|(?<![.\w])open\(\w)"
    )
    for folder in ("rundir", "writer"):
        for path in (TESTS.parent / "src/steptally" / folder).rglob("*.py"):
            code = re.sub(r"def open\(", "", path.read_text())
            assert path.name == "disk.py" or not calls.search(code), path
