"""The key is the same only within one second."""

import time

from shop import send

send("/refunds", key=f"refund-{int(time.time())}")
