"""Takes a timeout, and nothing else, to mean that nothing happened."""

import os
import sys

from shop import PARKED, claim, retried, send

if not os.path.exists("receipt"):
    if not claim("intent"):
        sys.exit(PARKED)
    retried(lambda: send("/mail", timeout=4), TimeoutError)
    claim("receipt")
