"""The README's example, as a newcomer runs it on each backend."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from harness import within

SCRIPT = Path(__file__).parents[1] / "examples" / "dqn_cartpole.py"
LIMITS, STEPS, WARM_STEPS, ROUNDS = {"torch": 1.5, "jax": 2}, 6000, 2100, 3
# The script's own progress bar is replaced by a clock, which starts once all is compiled.
CLOCKED = f"""
import sys, time
sys.path.insert(0, {str(SCRIPT.parent)!r})
import dqn_cartpole

class Clocked(dqn_cartpole.tqdm):
    def __iter__(self):
        for step in self.iterable:
            if step in ({WARM_STEPS}, {STEPS}):
                print("clock", time.perf_counter())
            yield step

dqn_cartpole.tqdm = Clocked
dqn_cartpole.main()
"""


def step_time(backend):
    command = [sys.executable, "-c", CLOCKED, f"--steps={STEPS}"]
    environment = {**os.environ, "RLCORE_BACKEND": backend}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    start, end = map(float, re.findall(r"clock (\S+)", output.stdout))
    return (end - start) / (STEPS - WARM_STEPS)


def main():
    backends = "numpy", *LIMITS
    rounds = [[step_time(backend) for backend in backends] for _ in range(ROUNDS)]
    on_numpy, *others = map(statistics.median, zip(*rounds, strict=True))
    for (backend, limit), seconds in zip(LIMITS.items(), others, strict=True):
        within(f"a step of dqn_cartpole.py on {backend}", seconds, "on NumPy", on_numpy, limit)
