"""A webhook on loopback, for apprise's `json://`."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import wait_until

TOKEN = "made-up-hook-token"


class Webhook(ThreadingHTTPServer):
    """Refuses requests while `is_down`, and answers none until `answers` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/{TOKEN}"
        self.messages = []
        self.requests = 0
        self.is_down = False
        self.answers = threading.Event()
        self.answers.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def titles(self):
        """Without the run's name."""
        return [message["title"].partition(": ")[2] for message in self.messages]

    def wait_for(self, count):
        wait_until(lambda: len(self.messages) >= count)
        return self.messages[count - 1]

    def end(self):
        self.answers.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_down = self.server.is_down
        self.server.requests += 1
        self.server.answers.wait()
        if not is_down:
            self.server.messages.append(message | {"time": time.monotonic()})
        with suppress(OSError):
            self.send_response(503 if is_down else 200)
            self.end_headers()

    def log_message(self, *arguments):
        pass
