"""Retries freely, under a key that comes from the order."""

from shop import retried, send

retried(lambda: send("/refunds", key="refund-order-7", timeout=1))
