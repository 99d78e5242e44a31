"""A quick share of the mirror's simulation, and proof that it notices a broken protocol."""

from collections import Counter

import pytest

from steptally.mirror import commits, snapshot, upload
from steptally.util.disk import HeldPath

from simulation.mirrors import WEIGHTS, simulate


@pytest.mark.slow
def test_every_checkpoint_resumes_through_a_thousand_faults():
    done = sum(map(simulate, range(40)), Counter())
    assert done.keys() == {*WEIGHTS, "promises checked"}


def does_not_sync_what_it_restores(monkeypatch):
    original = HeldPath.sync

    def sync(path, **options):
        return None if "restoring/" in path.relative else original(path, **options)

    monkeypatch.setattr(HeldPath, "sync", sync)


def takes_any_head_for_its_own(monkeypatch):
    monkeypatch.setattr(commits.Committer, "_has", lambda *_: True)


def takes_a_lost_reply_for_a_takeover(monkeypatch):
    monkeypatch.setattr(commits.Committer, "_has", lambda *_: False)


def deletes_claims(monkeypatch):
    original = commits.Committer.delete_garbage

    def delete_garbage(self):
        self._garbage |= set(map(snapshot.head_name, range(self.snapshot.head.number - 1)[-9:]))
        original(self)

    monkeypatch.setattr(commits.Committer, "delete_garbage", delete_garbage)


def uploads_unconfirmed_bytes(monkeypatch):
    original = upload.Uploader._compare
    monkeypatch.setattr(upload.Uploader, "_compare", lambda *given: original(*given[:-1], {}))


@pytest.mark.parametrize(
    "bug",
    [
        does_not_sync_what_it_restores,
        takes_any_head_for_its_own,
        takes_a_lost_reply_for_a_takeover,
        deletes_claims,
        uploads_unconfirmed_bytes,
    ],
)
def test_the_simulation_catches(bug, monkeypatch):
    bug(monkeypatch)
    with pytest.raises(AssertionError, match=r"Seed \d+ failed"):
        for seed in range(100):
            simulate(seed)
