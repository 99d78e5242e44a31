"""What `make wheel` leaves in dist/, and each way to install. `make test-wheel` runs these."""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest

from support import TESTS

ROOT = TESTS.parent

pytestmark = pytest.mark.timeout(600)


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def tracked(*paths):
    names = call("git", "ls-files", "-z", *paths, cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


@pytest.fixture
def wheel():
    (path,) = ROOT.glob("dist/*.whl")
    return path


@pytest.fixture
def sdist():
    (path,) = ROOT.glob("dist/*.tar.gz")
    return path


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, since the last commit may be older than the quickstart."""
    folder = tmp_path_factory.mktemp("clone")
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message=All"]):
        call(*git, *step, cwd=folder, env={"PATH": os.environ["PATH"]})
    return folder


@pytest.fixture
def git_url(clone):
    return f"git+file://localhost{quote(str(clone))}"  # An older pip wants a host here.


@pytest.fixture(scope="module")
def pythons():
    find = [sys.executable, ROOT / ".ci/newest_python.py"]
    return {"oldest": call(*find, "--oldest"), "newest": call(*find)}


def test_the_wheel_has_the_package_and_nothing_else(wheel, pythons):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        extension = archive.read("steptally/core/_compiled.abi3.so")
    metadata = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    expected = {name.removeprefix("src/") for name in tracked("src", ":!src/steptally/core/c")}
    expected.add("steptally/core/_compiled.abi3.so")
    assert {name for name in names if not name.startswith(metadata)} == expected
    assert f"{metadata}/licenses/LICENSE" in names
    assert os.fsencode(f"{Path(pythons['newest']).resolve().parents[1]}/lib") not in extension


def test_the_wheel_suits_old_systems(wheel):
    assert "-cp311-abi3-manylinux" in wheel.name
    # From 2.38, glibc's headers turn strtol into a symbol that older systems lack.
    if [int(part) for part in platform.libc_ver()[1].split(".")] < [2, 38]:
        assert "manylinux_2_17_" in wheel.name


def test_the_sdist_has_the_sources_and_nothing_else(sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    expected = tracked("src") | {"CHANGELOG.md", "LICENSE", "README.md", "PKG-INFO"}
    expected |= {"MANIFEST.in", "pyproject.toml", "setup.cfg", "setup.py"}
    assert {name for name in names if not name.startswith("src/steptally.egg-info/")} == expected


def test_a_build_without_the_extension_fails_and_leaves_no_old_wheel(clone, tmp_path):
    folder = tmp_path / "clone"
    call("git", "clone", clone, folder)
    (folder / "dist").mkdir()
    (folder / "dist/old.whl").touch()
    path = f"{ROOT}/.venv-packaging/bin:{os.environ['PATH']}"
    environment = os.environ | {"CC": "false", "PATH": path}
    done = subprocess.run([folder / ".ci/wheel"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "The C extension did not build" in done.stderr
    assert not (folder / "dist").exists()


def test_free_threaded_python_is_refused_in_plain_words():
    code = "import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; import setup"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("steptally does not support free-threaded Python")


@pytest.mark.parametrize(
    ("source", "python", "tools", "core"),
    [
        ("wheel", "oldest", "no compiler", "compiled"),
        ("wheel", "newest", "no compiler", "compiled"),
        ("git_url", "oldest", "no compiler", "twin"),
        ("git_url", "newest", "no compiler", "twin"),
        ("sdist", "oldest", "no compiler", "twin"),
        # pip builds a clone as it does a git URL, and `make wheel` has compiled the sdist.
        ("git_url", "newest", "compiler", "compiled"),
    ],
)
def test_a_new_environment_runs_the_quickstart(
    request, tmp_path, pythons, source, python, tools, core
):
    package = request.getfixturevalue(source)
    url = package.as_uri() if isinstance(package, Path) else package
    call(pythons[python], "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"

    unwanted = ("STEPTALLY_", "PYTHON", "CC", "LDSHARED", "VIRTUAL_ENV")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(unwanted)}
    # The user's cache may hold wheels that a compiler built.
    environment |= {"PIP_CACHE_DIR": str(tmp_path.parent / "pip-cache"), "CFLAGS": "-g0"}
    if tools == "no compiler":
        (programs / "git").symlink_to(shutil.which("git"))
        environment["PATH"] = str(programs)
    options = {"cwd": tmp_path, "env": environment}
    call(programs / "pip", "install", "--no-compile", f"steptally[view] @ {url}", **options)
    print(call(programs / "python", TESTS / "install/first_use.py", core, **options))
    shutil.rmtree(tmp_path / "venv")  # It is 150 MB, and pytest would keep it.
