"""The provider has no keys, so an intent without a receipt goes to a person."""

import os
import sys

from shop import PARKED, claim, send

if not os.path.exists("receipt"):
    if not claim("intent"):
        sys.exit(PARKED)
    send("/mail")
    claim("receipt")
