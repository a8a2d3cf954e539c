"""Acknowledges a webhook only after its keyed refund."""

from shop import send, serve


def handle(order, acknowledge):
    send("/refunds", order, key=order)
    acknowledge()


serve(handle)
