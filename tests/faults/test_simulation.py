"""A few hundred simulated faults, and proof that the simulation can fail.

`make test-crashes` injects 100,000. To replay a seed: `python -m simulation 1 SEED`, in tests/.
"""

import re
import sys
from pathlib import PurePath

import pytest

from steptally.rundir.directory import Directory, Unsynced
from steptally.rundir.live import LiveFile
from steptally.util.disk import File, HeldPath

from simulation.judge import FORMATS, STREAMS
from simulation.system import apply
from simulation.world import WEIGHTS, World, simulate
from support import TESTS


class Planter:
    """Plants bugs by wrapping methods, so that none depends on how a method's body is written."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def wrap(self, method, wrapper):
        """`wrapper` gets the true method, and then its arguments."""
        owner, name = method.__qualname__.split(".")
        cls = getattr(sys.modules[method.__module__], owner)
        self._monkeypatch.setattr(cls, name, lambda *args, **kw: wrapper(method, *args, **kw))

    def skip(self, method, when):
        self.wrap(method, lambda true, *args, **kw: None if when(*args) else true(*args, **kw))

    def watch(self, method):
        """Return a list that holds the arguments of each call of `method` while it runs."""
        calls = []

        def noting(true, *args, **kw):
            calls.append(args)
            try:
                return true(*args, **kw)
            finally:
                calls.pop()

        self.wrap(method, noting)
        return calls


def is_handling_a_failure(*_):
    return isinstance(sys.exception(), OSError)


def no_fsync_of_a_log(planter):
    syncing = planter.watch(LiveFile.sync)
    planter.skip(File.sync, when=lambda _: syncing)


def no_fsync_of_a_rewrite(planter):
    def write_whole(true, path, chunks, *, durable=True, **options):
        true(path, chunks, durable=False, **options)
        if durable:
            path.parent.sync()

    planter.wrap(HeldPath.write_whole, write_whole)


def no_fsync_of_directories(planter):
    planter.skip(Unsynced.sync, when=lambda _: True)


def a_ledger_entry_too_early(planter):
    def writelines(true, file, chunks):
        output = file._note.__self__
        output.position = output._backlog[0].batch.end
        file._note()
        true(file, chunks)

    planter.wrap(LiveFile.writelines, writelines)


def no_cut_after_a_restart(planter):
    going_back, uncut_sizes = planter.watch(LiveFile._go_back), []

    def cut(true, file, size):
        return uncut_sizes.append(file.stat().st_size) if going_back else true(file, size)

    def set_end(true, file, size, **options):
        true(file, uncut_sizes.pop() if uncut_sizes else size, **options)

    planter.wrap(File.cut, cut)
    planter.wrap(LiveFile._set_end, set_end)


def no_look_at_the_manifest(planter):
    def read(true, directory, home):
        was_known, directory.is_known = directory.is_known, False
        try:
            return true(directory, home)
        finally:
            directory.is_known = was_known

    planter.wrap(Directory._read_own_manifest, read)


def a_file_not_written_again(planter):
    planter.skip(HeldPath.sync, when=is_handling_a_failure)


def a_log_not_written_again(planter):
    planter.skip(LiveFile._write_unsynced_again, when=is_handling_a_failure)


def no_fsync_of_the_manifests_folder(planter):
    settling = planter.watch(Directory._settle_manifest)
    planter.skip(HeldPath.sync, when=lambda path: any(path is home for _, home in settling))


BUGS = [
    no_fsync_of_a_log,
    no_fsync_of_a_rewrite,
    no_fsync_of_directories,
    a_ledger_entry_too_early,
    no_cut_after_a_restart,
    no_look_at_the_manifest,
]
RARE_BUGS = [a_file_not_written_again, a_log_not_written_again, no_fsync_of_the_manifests_folder]


def test_every_kind_of_fault_keeps_the_promises():
    done = [simulate(seed) for seed in range(24)]
    assert {kind for faults in done for kind in faults} >= set(WEIGHTS)


def test_a_seed_always_tells_the_same_story():
    def story():
        (world := World(1, 25)).live()
        return [re.sub(r"'id': '\w+'", "", line) for line in world.story]

    assert story() == story() != []


class FailingFsyncs(World):
    """Checks after each job for what only a rare power loss, attempts later, would bring out."""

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
    bug(Planter(monkeypatch))
    assert len(risks_after_failed_fsyncs()) == 1


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches(bug, monkeypatch):
    bug(Planter(monkeypatch))
    with pytest.raises(AssertionError, match=r"Seed \d+ failed"):
        for seed in range(100):
            simulate(seed)


def test_only_the_seam_touches_the_disk():
    calls = re.compile(
        r"\b(os\.(?!fs|urandom|getppid|_exit|register)\w+\(|shutil|(?<![.\w])open\(\w)"
    )
    for pattern in ("rundir/*.py", "writer/*.py", "formats/**/file.py"):
        for path in (TESTS.parent / "src/steptally").glob(pattern):
            assert not calls.search(path.read_text().replace("def open(", "")), path
