"""Timing rivals side by side, and printing their ratios."""

import functools
import gc
import os
import statistics
import time

MISSES = []
#: Each comparison with a rival. The manual's performance page is made of these.
RESULTS = []


def race(*rivals, seconds=1.5, rounds=21, pause=0.02):
    """Return each function's median time per call.

    The rivals take turns, so that a slow spell of the machine falls on all of them. In each round
    a quick function runs often enough to fill its share of `seconds`.
    """
    repeats = []
    for function in rivals:
        function()
        gc.collect()
        end, count = time.perf_counter() + seconds / rounds / len(rivals), 0
        while time.perf_counter() < end or not count:
            function()
            count += 1
        repeats.append(count)
    samples = [[] for _ in rivals]
    gc.collect()
    for _ in range(rounds):
        for function, count, times in zip(rivals, repeats, samples, strict=True):
            time.sleep(pause)  # Torch's and XLA's workers spin for a while after their turn
            start = time.perf_counter()
            for _ in range(count):
                function()
            times.append((time.perf_counter() - start) / count)
    return [statistics.median(times) for times in samples]


def use_one_thread():
    """Call this before a topic's first kernel or JAX computation."""
    import torch

    torch.set_num_threads(1)
    os.environ["RLCORE_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA sizes its pool by this


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:  # or three digits of the smaller unit would round to 1e+03
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def megabytes(size):
    return f"{size / 1e6:,.0f} MB"


#: How to print each kind of cost.
COSTS = {
    "time": duration,
    "memory": megabytes,
    "operations": "{:,.0f}".format,
    "evaluations": "{:,.0f}".format,
}


def multiple(ratio):
    return f"{ratio:,.{0 if ratio >= 9.95 else 1 if ratio >= 2 else 2}f}x"


def report(work, ours, peer, theirs, ratio, target="", met=True):
    if not met:
        MISSES.append(work)
        target += "  MISSED"
    print(f"{work:<70}{ours:>9}  {peer:<24}{theirs:>9}{ratio:>9}  {target}", flush=True)


def cheaper(cost, work, ours, rival, theirs, at_least=None):
    """Print and record the rival's cost over ours. A rival is what a user could run instead."""
    RESULTS.append({"cost": cost, "work": work, "rival": rival, "theirs": theirs, "ours": ours})
    show, ratio = COSTS[cost], theirs / ours
    target = f"target {at_least:.3g}x" if at_least else ""
    report(work, show(ours), rival, show(theirs), multiple(ratio), target, ratio >= (at_least or 0))


faster = functools.partial(cheaper, "time")
leaner = functools.partial(cheaper, "memory")


def within(work, ours, floor, theirs, at_most=None, show=duration):
    """Print our cost as a multiple of a yardstick, such as a copy or the same call on less data."""
    target = f"limit {at_most:g}" if at_most else ""
    report(
        work,
        show(ours),
        floor,
        show(theirs),
        f"{ours / theirs:.2f}",
        target,
        not at_most or ours / theirs <= at_most,
    )


def under(work, ours, limit):
    report(work, duration(ours), "", "", "", f"limit {duration(limit)}", ours <= limit)


def note(work, text):
    print(f"{work:<70}{text}", flush=True)


def extra_memory(function):
    """Return the `peak_memory` of a second call."""
    function()
    return peak_memory(function)


def peak_memory(function):
    """Return by how much one call raises the resident memory at its peak. Needs Linux."""

    def read(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))

    gc.collect()
    time.sleep(0.2)  # XLA frees its buffers in the background
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # resets the peak
    before = read("VmRSS")
    function()
    return read("VmHWM") - before
