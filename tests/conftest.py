import os
import signal
import warnings

import pytest
from hypothesis import HealthCheck, settings

from steptally import SteptallyWarning
from steptally.storage import process
from steptally.storage.client import launch

from support import Script
from support.faulty_disk import FaultyDisk

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts background jobs ignoring Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The runs that tests kill must not send messages to whoever runs them.
os.environ.pop("STEPTALLY_NOTIFY", None)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test may use or fill the user's cache, or the user's bucket."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPTALLY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("STEPTALLY_MIRROR", raising=False)
        yield


@pytest.fixture(autouse=True)
def no_storage_stays_open():
    """A storage that outlived its test would fail whichever later ones ask for the only storage."""
    before = set(process.runs)
    yield
    left = [run for run in process.runs.copy() if run.is_open and run not in before]
    for run in left:
        run.start_closing()
    assert not left, "The test left a storage open."


@pytest.fixture
def run(tmp_path):
    """A run directory that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def warned():
    """The texts of steptally's warnings so far, from any thread."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", SteptallyWarning)
        texts = []
        warnings.showwarning = lambda message, *_, **__: texts.append(str(message))
        yield texts


@pytest.fixture
def script(tmp_path):
    """Starts a Python program in `tmp_path`, and ends it if the test has not."""
    started = []

    def start(code, *arguments, **options):
        started.append(Script(tmp_path / f"program{len(started)}.py", code, *arguments, **options))
        return started[-1]

    yield start
    for program in started:
        program.end()


@pytest.fixture
def own_writer():
    """A writer that no other test shares, so that it can be harmed."""
    process.close_everything()
    yield
    process.close_everything()


@pytest.fixture
def disk(tmp_path, monkeypatch, warned, own_writer):
    """Controls the disk as this test's writer sees it."""
    faulty = FaultyDisk(tmp_path / "disk-control")
    monkeypatch.setattr(launch, "WRITER_CODE", faulty.writer_code())
    yield faulty
    faulty.mend()
