"""Safe against a kill, but retries a lost reply at a provider with no keys."""

import os
import sys

from shop import PARKED, claim, retried, send

if not os.path.exists("receipt"):
    if not claim("intent"):
        sys.exit(PARKED)
    retried(lambda: send("/mail"), ConnectionError)
    claim("receipt")
