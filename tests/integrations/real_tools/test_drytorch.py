import csv
import itertools
import math
from contextlib import contextmanager

import drytorch
import pytest
import torch
from drytorch.core.log_events import MetricEvent
from drytorch.trackers.csv import CSVDumper as TheirDumper
from drytorch.trackers.csv import DryTorchDialect
from integrations.pages import run_examples, shown

from steptally import open_run
from steptally.integrations.drytorch import CSVDumper

# drytorch turns a tracker's exception into this warning.
pytestmark = pytest.mark.filterwarnings("error::drytorch.core.exceptions.TrackerExceptionWarning")

numbers = itertools.count()


class Semicolons(DryTorchDialect):
    delimiter = ";"
    lineterminator = "\n"


@pytest.fixture
def running(tmp_path):
    """Runs the experiment's one run with the given tracker, and gives the run's directory."""
    name = f"n{next(numbers)}"  # drytorch remembers the names and ids of a whole process.
    experiment = drytorch.Experiment({}, name=name, par_dir=tmp_path)

    @contextmanager
    def run_with(dumper, resume=False):
        experiment.trackers.remove_all()
        experiment.trackers.subscribe(dumper)
        with experiment.create_run(run_id=name, resume=resume, record=False):
            yield dumper.par_dir / "csv_metrics" / name / name

    return run_with


def report(epoch, model="Net", source="Train", **metrics):
    MetricEvent(model, source, epoch, metrics)


@pytest.mark.parametrize("dialect", [DryTorchDialect(), Semicolons()])
def test_the_bytes_and_a_restarted_run_are_drytorchs(running, tmp_path, dialect):
    found = []
    for kind in (CSVDumper, TheirDumper):
        dumper = kind(tmp_path / kind.__module__, dialect)
        with running(dumper) as run:
            for n, epoch in enumerate([1, 2, 1, 2, 3, 4, 5]):
                report(epoch, loss=n / 3, iter=math.inf)
                report(epoch, source="Val, 1", loss=-0.5)
            loaded = [dumper.load_metrics("Net", limit) for limit in (-1, 0, 2, 4)]
            assert dumper.read_csv("Net", "Train")[0] == [1, 2, 3, 4, 5]
        assert open_run(run).series("Net/Train/iter") == ([1, 2, 1, 2, 3, 4, 5], [math.inf] * 7)
        found.append((loaded, {path.name: path.read_bytes() for path in run.glob("Net/*.csv")}))
    assert found[0] == found[1]


def test_going_back_to_a_checkpoint_keeps_the_epochs_before_it(running):
    with running(dumper := CSVDumper()):
        for n, epoch in enumerate([1, 2, 3, 4, 3, 4, 4]):
            report(epoch, n=n)
        assert dumper.read_csv("Net", "Train") == ([1, 2, 3, 4], {"n": [0, 1, 4, 6]})
        assert dumper.load_metrics("Net", 3) == {"Train": ([1, 2, 3], {"n": [0, 1, 4]})}


@pytest.mark.parametrize("first", [CSVDumper, TheirDumper])
def test_a_resumed_run_takes_metrics_by_name(running, first):
    with running(first()):
        report(1, a=1.0, b=10.0)
    with running(ours := CSVDumper(), resume=True) as run:
        assert ours.load_metrics("Net") == {"Train": ([1], {"a": [1], "b": [10]})}
        report(2, c=torch.tensor(0.5), b=20.0, a=2.0)
        report(3, a=math.nan)
        ours_read = ours.load_metrics("Net")
    with running(theirs := TheirDumper(), resume=True):
        theirs_read = theirs.load_metrics("Net")
    metrics = {
        "a": [1.0, 2.0, math.nan],
        "b": [10.0, 20.0, math.nan],
        "c": [math.nan, 0.5, math.nan],
    }
    assert repr(ours_read) == repr(theirs_read) == repr({"Train": ([1, 2, 3], metrics)})
    assert open_run(run).series("Net/Train/a")[0] == [1, 2, 3]


def test_a_run_that_is_not_resumed_starts_clean(running):
    dumper = CSVDumper()
    with running(dumper):
        report(1, old=1.0)
        report(1, source="Stale", old=1.0)
    with running(dumper) as run:
        assert dumper.load_metrics("Net") == {}
        report(5, new=2.0)
        assert dumper.load_metrics("Net") == {"Train": ([5], {"new": [2.0]})}
    assert len(list(run.glob(".steptally/replaced-*/Net/*.csv"))) == 2


def test_a_file_that_drytorch_left_without_a_header_is_continued(running):
    with running(TheirDumper()):
        report(1, loss=1.0)
        report(1, model="Second", loss=2.0)
    with running(ours := CSVDumper(), resume=True):
        assert ours.read_csv("Second", "Train") == ([1], {"loss": [2.0]})
        report(2, model="Second", loss=3.0)
    with running(theirs := TheirDumper(), resume=True):
        assert theirs.read_csv("Second", "Train") == ([1, 2], {"loss": [2.0, 3.0]})


def test_odd_names_and_values_stay_inside_the_run(running, tmp_path):
    with running(dumper := CSVDumper()) as run:
        report(1, model="..", source="../../up", Epoch=7.0, odd=object(), none=None)
        ((source, (epochs, metrics)),) = dumper.load_metrics("..").items()
    assert (source, epochs, metrics["Epoch_"]) == ("../../up", [1], [7.0])
    assert [path.parent.parent for path in tmp_path.rglob("*.csv")] == [run]


def test_a_dialect_that_cannot_hold_every_value_is_refused():
    class Bare(csv.excel):
        quoting = csv.QUOTE_NONE

    with pytest.raises(ValueError, match="dialect"):
        CSVDumper(dialect=Bare)


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("drytorch.md")
    assert len(list(tmp_path.rglob("Net/Training.csv"))) == 1
    assert open_run("runs").series("Net/Training/mse")[0] == [1, 2, 3]
    counts, panels, compared = shown("runs")
    assert counts == {"Net/Training/mse": [3]}
    assert panels == list(compared["metrics"]) == ["Net/Training/mse"]
