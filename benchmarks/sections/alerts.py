"""How soon an alert reaches a webhook on loopback, and what the watching costs."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from time import perf_counter

from benchmarks.harness import ROOT, Bench
from benchmarks.pairs import take_turns
from benchmarks.results import Table

DELAYS = Table("From the event to the webhook")
KILL, NAN, SECONDS = "kill -9", "a NaN, with a tick of 1 s", "seconds"
COSTS = Table("With alerts and a URL, ns a row: over the same code without the rules")
CALL, CPU, NAN_CPU = "the call", "the writer's CPU", "the writer's CPU, with a key that is NaN"

# Each process has a speed of its own, which differs by more than the cost that is measured here.
_PROCESS_PAIRS = 8  # In each round.
_PAIRS, _SLICE_ROWS = 16, 5000  # Of each of those.
_PATIENCE_S = 60
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
_TRAINER = """
import sys
from steptally import EventStorage

with EventStorage(sys.argv[1], notify=sys.argv[2]) as storage:
    storage.log({"loss": 1.0})
    storage.flush_sync(durable=False)
    print(flush=True)
    for line in sys.stdin:
        storage.log({"loss": float(line)})
"""


class _Webhook(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://127.0.0.1:{self.server_port}"
        self.arrivals: queue.SimpleQueue[tuple[float, str]] = queue.SimpleQueue()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def seconds_until(self, title: str, start: float) -> float:
        arrived, found = self.arrivals.get(timeout=_PATIENCE_S)
        assert title in found, found
        return arrived - start


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.arrivals.put((perf_counter(), message["title"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


async def run(bench: Bench) -> None:
    with _Webhook() as hook:
        for _ in range(bench.rounds):
            _time_delays(bench, hook)
        for _ in range(bench.scaled(bench.rounds * _PROCESS_PAIRS)):
            await _compare_costs(bench, hook.url)
        hook.shutdown()


def _time_delays(bench: Bench, hook: _Webhook) -> None:
    command = [sys.executable, "-c", _TRAINER, tempfile.mkdtemp(dir=bench.scratch), hook.url]
    with subprocess.Popen(command, text=True, bufsize=1, **_PIPES) as trainer:
        trainer.stdout.readline()  # A tick has just begun, which is the worst case.
        start = perf_counter()
        trainer.stdin.write("nan\n")
        bench.results.add(DELAYS, NAN, {SECONDS: hook.seconds_until("became NaN", start)})
        start = perf_counter()
        trainer.kill()
        bench.results.add(DELAYS, KILL, {SECONDS: hook.seconds_until("killed", start)})


async def _compare_costs(bench: Bench, url: str) -> None:
    def start(url: str) -> subprocess.Popen[str]:
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch))
        command = [sys.executable, "-m", "benchmarks.probes.alerts", directory, url]
        return stack.enter_context(
            subprocess.Popen(command, cwd=ROOT, text=True, bufsize=1, **_PIPES)
        )

    def log_slice(program: subprocess.Popen[str], has_nan: bool) -> list[float]:
        program.stdin.write(json.dumps([bench.scaled(_SLICE_ROWS), has_nan]) + "\n")
        return json.loads(program.stdout.readline())

    with ExitStack() as stack:
        programs = [start(url), start("off")]
        for has_nan in (False, True):
            sides = [partial(log_slice, program, has_nan) for program in programs]
            for ours, theirs in await take_turns(*sides, bench.scaled(_PAIRS)):
                call, cpu = zip(ours, theirs, strict=True)
                bench.results.add_pairs(COSTS, NAN_CPU if has_nan else CPU, [cpu])
                bench.results.add_pairs(COSTS, CALL, [call])
