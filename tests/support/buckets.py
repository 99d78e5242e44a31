"""An S3 server on loopback, which counts its requests and can be made to fail."""

import logging
import threading
from contextlib import contextmanager

SECRET, TOKEN = "dummy-secret-0123456789", "dummy-token-0123456789"
BUCKET = "bucket"


class S3:
    def __init__(self, app):
        self.requests = []  # Each one's method, path and bytes.
        self.refusal = None  # An HTTP status and S3's code for it.
        self.refuses_only = ("", "")  # A method, and a part of the path.
        self.ignores_conditions = False
        self.is_answering = threading.Event()
        self.is_answering.set()
        self.environment = {}
        self._app, self._lock = app, threading.Lock()

    def __call__(self, request, start_response):
        size = int(request.get("CONTENT_LENGTH") or 0)
        self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"], size))
        self.is_answering.wait()
        method, part = self.refuses_only
        is_meant = method in request["REQUEST_METHOD"] and part in request["PATH_INFO"]
        if refusal := is_meant and self.refusal:
            request["wsgi.input"].read(size)
            start_response(refusal[0], [])
            # As S3 does, it quotes the signed request.
            token = request.get("HTTP_X_AMZ_SECURITY_TOKEN")
            return [f"<Error><Code>{refusal[1]}</Code><Request>{token}</Request></Error>".encode()]
        if self.ignores_conditions:
            request.pop("HTTP_IF_NONE_MATCH", None)
        with self._lock:  # moto's own check of a condition is not locked.
            return list(self._app(request, start_response))


@contextmanager
def serve_s3():
    """Yield the server. No client may be made without its `environment`."""
    from urllib.request import ProxyHandler, Request, build_opener

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    s3.environment = {
        "AWS_ENDPOINT_URL": (endpoint := f"http://127.0.0.1:{server.port}"),
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
    }
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        build_opener(ProxyHandler({})).open(Request(f"{endpoint}/{BUCKET}", method="PUT")).close()
        yield s3
    finally:
        s3.is_answering.set()
        server.shutdown()
        server.server_close()
