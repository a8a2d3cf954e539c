"""Writes the effect to a ledger and then records it, with no sync or request between the two."""

import os

from shop import claim

if not os.path.exists("done"):
    with open("ledger", "a") as ledger:
        ledger.write("refund order-7\n")
    claim("done")
