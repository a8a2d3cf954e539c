"""Races the refund against the acknowledgement, and keeps no record of what is owed."""

import threading
import time

from shop import send, serve


def handle(order, acknowledge):
    threading.Thread(target=send, args=("/refunds", order, order)).start()
    time.sleep(0.02)
    acknowledge()


serve(handle)
