"""A stand-in, on loopback, for the service that tells an AWS instance of its end."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.clusters import ROOT

SCRIPT = ROOT / "deploy/spot_notice.py"


@contextmanager
def spot_service(*statuses, seconds=120):
    """Its URL. It answers with each of `statuses`, and then with a notice."""
    left = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def do_PUT(self):
            asked = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
            self.answer(200 if asked else 400, "token")

        def do_GET(self):
            asked = self.path, self.headers["X-aws-ec2-metadata-token"]
            status = (left or [200]).pop(0) if asked == ("/latest/meta-data/spot/instance-action", "token") else 401
            end = f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
            self.answer(status, json.dumps({"action": "terminate", "time": end}))

        def log_message(self, *line):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
