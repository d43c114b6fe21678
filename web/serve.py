"""`arcray serve`: a search page and a JSON API over one gallery, in this process."""

import math
import os
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from arcray.core.compute import Device
from arcray.core.errors import UserError
from arcray.core.fast_paths import Precision
from arcray.core.progress import say
from arcray.core.storage import PathLike
from arcray.inference.loaded import load
from arcray.retrieval.embeddings import open_together
from arcray.retrieval.gallery import Gallery
from arcray.web.serve_api import make_app
from arcray.web.serve_guard import is_loopback
from arcray.web.serve_public import public_view
from arcray.web.serve_service import Service

_TOKEN = re.compile(r"[!-~]{16,}")
_MAKE_TOKEN = "export ARCRAY_TOKEN=$(python -c 'import secrets; print(secrets.token_urlsafe())')"
_CONNECTIONS = 256
_GRACE_SECONDS = 5


class Server:
    """It runs in a thread of its own, so it works beside a notebook's event loop."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_CONNECTIONS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"Server(url='{self.url}')"

    def wait(self) -> None:
        """Until it is stopped, or Ctrl-C stops it."""
        with suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                self._thread.join(1)
        self.stop()

    def stop(self) -> None:
        """Finish the requests that have begun, and free the port."""
        self._uvicorn.should_exit = True
        self._thread.join()


def serve(
    model: str | Path,
    gallery: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    columns: Sequence[str] = (),
    rerank: str = "auto",
    train: PathLike | None = None,
    no_match_below: float | None = None,
    upload_mb: float = 20,
    size: int | None = None,
    scales: Sequence[float] = (1.0,),
    precision: Precision = "auto",
    device: Device = "auto",
    background: bool = False,
) -> Server:
    """Serve `gallery`, an embeddings folder or an index, until Ctrl-C; with `background`, return once it is ready.

    Any `host` but loopback needs a `token`, by default the variable ARCRAY_TOKEN. Port 0 takes a free one.
    Callers can see and filter on ids, labels and the gallery's `columns` that are named here, and on no others.
    `no_match_below` is the cosine for 'no match', in place of the model's own.
    """
    token = os.environ.get("ARCRAY_TOKEN") or None if token is None else token
    if token is None and not is_loopback(host):
        raise UserError(f"Other machines can reach --host '{host}', so it needs a token. Make one: {_MAKE_TOKEN}")
    if token is not None and not _TOKEN.fullmatch(token):
        raise UserError(f"The token must be 16 or more ASCII characters without spaces. Make one: {_MAKE_TOKEN}")
    if not 0 < upload_mb < math.inf:
        raise UserError(f"--upload-mb is {upload_mb}; it must be a positive number.")
    if no_match_below is not None and not -1 <= no_match_below <= 1:
        raise UserError(f"--no-match-below is {no_match_below}; it must be a cosine, from -1 to 1.")
    with ExitStack() as unless_serving:
        listener = unless_serving.enter_context(_listen(host, port))
        stored, *labelled = open_together([gallery] if train is None else [gallery, train])
        public = public_view(stored, [columns] if isinstance(columns, str) else columns)
        held = Gallery(public, rerank, labelled[0] if labelled else None)
        paths = stored.column("path") if "path" in stored.columns else None
        loaded = load(model, size=size, scales=scales, precision=precision, device=device)
        service = Service(loaded, held, paths, no_match_below, round(upload_mb * 1e6))
        server = Server(make_app(service, token), listener)
        unless_serving.pop_all()
    say(f"Searching {held.count:,} images at {server.url} (the API: {server.url}/docs)")
    if not background:
        server.wait()
    return server


def _listen(host: str, port: int) -> socket.socket:
    """Before the slow loading, so that a port in use is named at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", str(error)).partition(" (")[0].rstrip(".")
        raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host.") from error
    # Connections inherit this. Without it, the body of an answer waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
