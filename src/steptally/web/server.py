"""The viewer's server. It gives out the page and JSON, and never logged content as a document.

The token is the first part of every path. So relative URLs carry it, and no cookie is needed, which
a browser would also send to other people's ports on the same host.
"""

import ipaddress
import json
import secrets
import socket
import threading
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

import anyio
import uvicorn
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from steptally.analysis.catalog import Catalog
from steptally.web import PAGE, plotly_script
from steptally.web.answers import Answers, as_json

MAX_ANSWER_BYTES = 48 << 20

_MAX_QUESTION_BYTES = 1 << 20
_WORKERS = 3
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_HEADERS = {
    # plotly needs inline styles. A logged page inherits this policy, and so reaches no network.
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; media-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Viewer:
    """An ASGI application. It listens from the moment that it is made, and answers in `serve`."""

    def __init__(
        self, catalog: Catalog, host: str, port: int, other_hosts: Collection[str]
    ) -> None:
        self._files = {path.name: path for path in (*PAGE.iterdir(), plotly_script())}
        self._files[""] = self._files["index.html"]
        self._catalog = catalog
        self._answers = Answers(catalog)
        self._token = secrets.token_urlsafe(24)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, port), family=family)
        address, port = self._socket.getsockname()[:2]
        self._is_public = ipaddress.ip_address(address).is_unspecified
        name = socket.gethostname() if self._is_public else host
        self._hosts = _LOOPBACK | {each.lower() for each in (name, *other_hosts)}
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{port}/{self._token}/"
        self._workers = anyio.CapacityLimiter(_WORKERS)

    def serve(self) -> None:
        # The search for runs goes on while the browser loads the page.
        threading.Thread(target=self._answers.ask, args=("runs", {}), daemon=True).start()
        config = uvicorn.Config(
            self,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_level="error",
            proxy_headers=False,
            timeout_graceful_shutdown=1,
            h11_max_incomplete_event_size=_MAX_QUESTION_BYTES,
        )
        uvicorn.Server(config).run([self._socket])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not (self._is_ours(f"//{host}") and (origin is None or self._is_ours(origin))):
            return PlainTextResponse("Unknown host. For a proxy, pass --allow-host NAME.", 403)
        token, slash, name = request.scope["path"].removeprefix("/").partition("/")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return PlainTextResponse("Open the whole address that `steptally view` printed.", 403)
        if request.method != "GET":
            return PlainTextResponse("Only GET is answered.", 405, {"allow": "GET"})
        if not slash:
            return RedirectResponse(f"{self._token}/")
        if name in self._files:
            return FileResponse(self._files[name])
        if not name.startswith("api/"):
            return PlainTextResponse("No such page.", 404)
        if name == "api/runs":  # The page must hear of changes while long work goes on.
            return await self._answer(request, "runs")
        async with self._workers:
            is_wanted = not await request.is_disconnected()
            return await self._answer(request, name[4:]) if is_wanted else Response()

    async def _answer(self, request: Request, name: str) -> Response:
        try:
            fields = dict(json.loads(request.query_params.get("q", "{}")))
        except (ValueError, TypeError, RecursionError):
            return PlainTextResponse("q must be a JSON object.", 400)

        def work() -> str:
            text = json.dumps(as_json(self._answers.ask(name, fields)), separators=(",", ":"))
            refusal = f"this is {len(text) >> 20} MiB, too much for a page. See `steptally rows`."
            return text if len(text) <= MAX_ANSWER_BYTES else json.dumps({"error": refusal})

        text = await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
        return Response(text, media_type="application/json")

    def _is_ours(self, url: str) -> bool:
        """Another site can make its own name lead here, but it cannot be one of our names."""
        with suppress(ValueError):
            name = urlsplit(url).hostname or ""
            return name in self._hosts or (self._is_public and bool(ipaddress.ip_address(name)))
        return False
