"""A random key, which is in place before it is first used and is never replaced."""

import contextlib
import os

from shop import retried, send

with open(draft := f"key-{os.getpid()}", "w") as file:
    file.write(os.urandom(8).hex())
with contextlib.suppress(FileExistsError):
    os.link(draft, "key")
with open("key") as file:
    key = file.read()
retried(lambda: send("/refunds", key=key, timeout=1))
