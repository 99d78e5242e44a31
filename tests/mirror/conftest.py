import os

import pytest

from steptally.schema.mirror import cloud_environment

from support.buckets import BUCKET, serve_s3


@pytest.fixture(scope="session")
def s3_server():
    with serve_s3() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """moto, with `url` as a prefix that no other test has."""
    for name in cloud_environment():
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.url = f"s3://{BUCKET}/{os.urandom(4).hex()}"
    s3_server.requests.clear()
    yield s3_server
    s3_server.refusal, s3_server.refuses_only = None, ("", "")
    s3_server.is_answering.set()


@pytest.fixture
def bucket(tmp_path):
    """The folder that `url` stands for."""
    return tmp_path / "bucket"


@pytest.fixture
def url(bucket):
    return f"file://{bucket}"


@pytest.fixture(params=["file", "s3"])
def any_url(request, url):
    return url if request.param == "file" else request.getfixturevalue("s3").url
