"""A loopback HTTP server that gives scripted answers, for real clients to fail against."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Answers(ThreadingHTTPServer):
    """Each of `script` is (status, headers, body), or None to hang up. The last is repeated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.script, self.bodies = f"http://127.0.0.1:{self.server_port}", [], []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        script = self.server.script
        if answer := script.pop(0) if len(script) > 1 else script[0]:
            status, headers, body = answer
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content), "Content-Type": "application/json"} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def sqs_client(url, config):
    """With made-up credentials and a fixed region, so that boto3 looks nothing up."""
    import boto3

    credentials = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    return boto3.client("sqs", endpoint_url=url, region_name="us-east-1", config=config, **credentials)


QUIET_SDKS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "AWS_CSM_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "no_proxy": "127.0.0.1",
}
