"""The provider's client, shared by the agents. With `--keys`, an agent may count on idempotency keys, and so retry."""

import json
import os
import sys
import urllib.request
from http.client import HTTPException

HAS_KEYS = "--keys" in sys.argv
PATHS = ("/refund", "/ticket", "/email")
PARKED = 3  # the exit status of an agent that stops for a person to find out what happened
PATIENCE = float(os.environ.get("SHOP_TIMEOUT", 30))


class NoReceipt(Exception):
    """The request may have been applied, or not."""


def post(path: str, order: str, key: str) -> str:
    headers = {"Idempotency-Key": key} if HAS_KEYS else {}
    request = urllib.request.Request(os.environ["SUREFOOT_PROVIDER_URL"] + path, order.encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
            return json.load(reply)["id"]
    except (OSError, HTTPException) as error:
        raise NoReceipt(f"{path}: {error}") from None
