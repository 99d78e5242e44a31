"""The server's guards, each against a real server of the test's own."""

import base64
import http.client
import json
import signal
import socket
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

from steptally import EventStorage
from steptally.analysis.media import MAX_FILE_BYTES
from steptally.web.server import MAX_ANSWER_BYTES


def request(url, path=None, method="GET", **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port)
    try:
        connection.request(method, path or parts.path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers
    finally:
        connection.close()


def ask(url, name, **fields):
    request(url, f"{urlsplit(url).path}api/runs")  # It waits for the search.
    path = f"{urlsplit(url).path}api/{name}?{urlencode({'q': json.dumps(fields)})}"
    return json.loads(request(url, path)[1])


def test_it_listens_on_loopback_and_wants_the_token(serve, tmp_path):
    url, other = serve(tmp_path), urlsplit(serve(tmp_path)).path
    token = urlsplit(url).path
    assert [c.laddr.ip for c in psutil.Process(serve.last.pid).net_connections()] == ["127.0.0.1"]
    assert len(token) > 30 and other != token
    for path in ("/", "/api/runs", "/app.js", other, f"{token[:-2]}/", "/%ff/", f"/{token}"):
        status, body, _ = request(url, path)
        assert status == 403 and token[1:-1].encode() not in body
    assert request(url)[0] == request(url, f"{token}api/runs")[0] == 200
    assert request(url, token[:-1])[2]["location"] == token[1:]


def test_hosts_origins_methods_and_headers(serve, tmp_path):
    url = serve(tmp_path, "--allow-host", "Hub.example")
    for host in ("localhost:1", "127.0.0.1", "[::1]:80", "hub.example:443"):
        assert request(url, Host=host, Origin=f"http://{host}")[0] == 200
    for host in (
        "evil.example",
        "localhost.evil.example",
        "localhost@evil.example",
        "[",
        "10.0.0.1",
    ):
        assert request(url, Host=host)[0] == request(url, Origin=f"http://{host}")[0] == 403
    assert request(url, Origin="null")[0] == 403
    for method in ("POST", "PUT", "DELETE", "OPTIONS", "HEAD"):
        assert request(url, method=method)[0] == 405
    for path in (None, "/"):
        headers = request(url, path)[2]
        assert "default-src 'none'; script-src 'self';" in headers["content-security-policy"]
        assert headers["referrer-policy"] == "no-referrer" and "set-cookie" not in headers


def test_only_the_runs_own_files_are_served(serve, tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(b"secret")
    with EventStorage(run := tmp_path / "runs/a") as storage:
        storage.log({"outside": str(secret), "up": "../../secret.png", "link": "link.png"})
        storage.stream("moved").log({"image": "secret.png"})
    (run / "link.png").symlink_to(secret)
    (run / "folder").symlink_to(tmp_path)
    (run / "config.png").symlink_to(run / "history.json")
    (run / "own.png").write_bytes(b"own")
    (run / "moved").rename(tmp_path / "moved")
    (run / "moved").symlink_to(tmp_path / "moved")
    (tmp_path / "moved/secret.png").write_bytes(b"secret")
    url = serve(tmp_path / "runs")
    assert (
        base64.b64decode(ask(url, "file", run="a", item="own.png")["answer"]["content"]) == b"own"
    )
    names = [str(secret), "../../secret.png", "link.png", "folder/secret.png", "config.png"]
    for name in (
        *names,
        "%2e%2e/%2e%2e/secret.png",
        "history.json",
        ".steptally/run.json",
        "\0.png",
    ):
        assert "is not a file of this run" in ask(url, "file", run="a", item=name)["error"]
    for place in ({"run": ".."}, {"stream": "../.."}, {"shard": "../.."}, {"stream": "moved"}):
        assert "answer" not in ask(url, "file", **{"run": "a", "item": "secret.png"} | place)
    assert ask(url, "media", run="a", item="outside")["answer"]["items"][0]["files"] == {}
    for path in ("../answers.py", "%2e%2e/answers.py", str(secret), "a/own.png"):
        assert request(url, urlsplit(url).path + path)[0] == 404


def test_answers_are_bounded_and_bad_questions_are_refused(serve, run):
    with EventStorage(run, sinks=["jsonl"]) as storage:
        storage.log({"text": "a b" * (MAX_ANSWER_BYTES // 3 + 1)})
        storage.stream("many").log_batch({"loss": list(range(100_000))})
    with (run / "large.mp4").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + (1 << 20))
    url = serve(run)
    (row,) = ask(url, "rows", run="run")["answer"]["rows"]
    assert len(json.dumps(row)) < 1000
    assert "too much for a page" in ask(url, "row", run="run", item=row["id"])["error"]
    assert "33 MiB" in ask(url, "file", run="run", item="large.mp4")["error"]
    assert len(ask(url, "rows", run="run", stream="many")["answer"]["rows"]) == 50
    for fields in ({"slices": 10**9}, {"smooth": 1}, {"start": "x"}, {"nonsense": 1}, {"keys": 1}):
        assert "error" in ask(url, "curves", **{"run": "run", "keys": ["loss"]} | fields)
    for name in ("ask", "_relative", "__init__", "nothing"):
        assert "no question" in ask(url, name)["error"]
    assert request(url, f"{urlsplit(url).path}api/runs?q=[1")[0] == 400


def test_ctrl_c_ends_it_quietly(serve, tmp_path):
    assert request(serve(tmp_path))[0] == 200
    serve.last.send_signal(signal.SIGINT)
    assert serve.last.wait() == 0


@pytest.mark.parametrize("cause", ["does not exist", "cannot be listened on", '".[view]"'])
def test_what_keeps_it_from_starting_is_named(tmp_path, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        hide = "sys.modules['uvicorn'] = None; " * ("view" in cause)
        code = f"import sys; {hide}from steptally.cli import main; main()"
        path, port = tmp_path / ("nothing" * ("exist" in cause)), str(taken.getsockname()[1])
        command = [sys.executable, "-c", code, "view", path, "--port", port]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1
