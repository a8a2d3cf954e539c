import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def fake():
    """Starts a user's own fake, and returns its address. `answer(handler, body)` returns a status and JSON, or None."""

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                if answered := answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0)))):
                    data = json.dumps(answered[1]).encode()
                    self.send_response(answered[0])
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        cleanup.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with contextlib.ExitStack() as cleanup:
        yield start
