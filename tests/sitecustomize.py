"""Python runs this on start-up in the processes that tests start, whose path has this folder."""

import gc

gc.set_threshold(200_000, 20, 100)  # as in `tiers.py`, which says why
