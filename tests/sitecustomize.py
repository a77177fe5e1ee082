"""Less garbage collection, for pytest and for the processes that tests start.

Torch, JAX and numba keep millions of objects. At Python's own thresholds their compilers spend much
of their time in the collector, and the last collection takes a second. Python runs this file on
start-up where its folder is on the path, and `tiers.py` runs it for pytest.
"""

import atexit
import gc

gc.set_threshold(200_000, 20, 100)
atexit.register(gc.freeze)
