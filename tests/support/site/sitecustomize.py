"""For a program that imports a large framework, whose objects the collector goes through again and again, and once
more at the exit. That is a fifth of such a program's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
