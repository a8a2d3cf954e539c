"""Serves a desk inside the test's process."""

import contextlib
import threading

from surefoot.desk import server


@contextlib.contextmanager
def in_background(desk, host_app=None, port=0):
    """Serve on loopback while the block lasts, and give the URL. `host_app` has the desk mounted."""
    serving = server.Server(desk)
    serving.config.app = host_app or desk
    with server.listen("127.0.0.1", port) as listener:
        thread = threading.Thread(target=serving.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield server.url_of(listener)
        finally:
            serving.should_exit = True
            thread.join()
