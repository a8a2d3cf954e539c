"""Removes the intent before it writes the receipt."""

import os
import sys

from shop import PARKED, claim, send

if not os.path.exists("receipt"):
    if not claim("intent"):
        sys.exit(PARKED)
    send("/mail")
    os.unlink("intent")
    claim("receipt")
