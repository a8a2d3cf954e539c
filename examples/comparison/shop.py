"""The provider's client, shared by the three agents. With `--keys`, an agent may count on idempotency keys."""

import json
import os
import sys
import urllib.request

HAS_KEYS = "--keys" in sys.argv


def post(path: str, order: str, key: str) -> str:
    headers = {"Idempotency-Key": key} if HAS_KEYS else {}
    request = urllib.request.Request(os.environ["SUREFOOT_PROVIDER_URL"] + path, order.encode(), headers)
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply)["id"]
