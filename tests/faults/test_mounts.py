"""Mounts that lack an operation, as SMB, FUSE and buckets do."""

import errno
import os
import stat

import pytest

from steptally import EventStorage, WriteError
from steptally.util import disk

from support import counting, csv_rows, series

REFUSALS = [errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP]
OPERATIONS = {
    "chmod": ("fchmod", lambda *_: True),
    "directory fsync": ("fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode)),
    "link": ("link", lambda *_: True),
    "O_TMPFILE": ("open", lambda _, flags, *mode: flags & os.O_TMPFILE == os.O_TMPFILE),
    "rename": ("replace", lambda *_: True),
}


class Mount:
    """Stands for `os` at the disk seam."""

    def __init__(self, lacks, code):
        self._lacks, self._code = dict(OPERATIONS[name] for name in lacks), code
        self.refused = 0

    def __getattr__(self, name):
        def call(*arguments, **options):
            if self._lacks[name](*arguments):
                self.refused += 1
                raise OSError(self._code, os.strerror(self._code))
            return getattr(os, name)(*arguments, **options)

        return call if name in self._lacks else getattr(os, name)


@pytest.mark.parametrize("code", REFUSALS, ids=errno.errorcode.get)
@pytest.mark.parametrize(
    "lacks",
    ["chmod", "directory fsync", "link", "O_TMPFILE", "chmod, directory fsync, link"],
)
def test_a_run_is_written_widened_and_rewound(run, monkeypatch, lacks, code):
    monkeypatch.setattr(disk, "os", mount := Mount(lacks.split(", "), code))
    with EventStorage(run, writer="thread", config={"lr": 1}) as storage:
        (run / "progress.csv").chmod(0o600)
        for n in range(4):
            storage.log({"n": n, f"late{n}": 1})
            storage.stream("side").log({"n": n})
            storage.checkpoint_sync()
    with EventStorage(run, writer="thread", config={"lr": 1}, resume=2) as storage:
        storage.log({"n": 2, "last": 1})
    assert mount.refused
    assert series(run, "n") == counting(3)
    assert csv_rows(run)[-1]["last"] == "1"
    assert stat.S_IMODE((run / "progress.csv").stat().st_mode) == 0o600
    assert not list(run.rglob("*.tmp"))


@pytest.mark.parametrize("code", [*REFUSALS, errno.EXDEV], ids=errno.errorcode.get)
def test_a_mount_without_rename_is_named(run, monkeypatch, code):
    monkeypatch.setattr(disk, "os", Mount(["rename", "O_TMPFILE"], code))
    with pytest.raises(WriteError, match="the file system refuses to rename"):
        EventStorage(run, writer="thread").open()
    assert not list(run.rglob("*.tmp"))


def test_a_rename_that_is_first_needed_later_is_named_and_loses_nothing(run, monkeypatch, warned):
    with EventStorage(run, writer="thread") as storage:
        storage.log({"n": 0})
        storage.flush_history()
        with monkeypatch.context() as patch:
            patch.setattr(disk, "os", Mount(["rename"], errno.ENOSYS))
            storage.log({"n": 1, "late": 1})
            with pytest.raises(WriteError, match=r"progress\.csv: the file system refuses to ren"):
                storage.flush_history()
    assert series(run, "n") == counting(2)


def test_a_directorys_fsync_that_fails_is_no_refusal(run, monkeypatch):
    monkeypatch.setattr(disk, "os", Mount(["directory fsync"], errno.EIO))
    with pytest.raises(WriteError, match="Input/output error"):
        EventStorage(run, writer="thread").open()
