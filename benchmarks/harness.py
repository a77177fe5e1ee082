"""Timing rivals side by side, and printing their ratios."""

import gc
import os
import statistics
import time

MISSES = []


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
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def report(work, ours, peer, theirs, ratio, target="", met=True):
    if not met:
        MISSES.append(work)
        target += "  MISSED"
    print(
        f"{work:<58}{ours:>9}  {peer:<20}{theirs:>9}{ratio:>9}  {target}",
        flush=True,
    )


def faster(work, ours, peer, theirs, at_least=None):
    """Print how many times faster than the peer we are."""
    target = f"target {at_least:g}x" if at_least else ""
    report(
        work,
        duration(ours),
        peer,
        duration(theirs),
        f"{theirs / ours:.{1 if theirs > 3 * ours else 2}f}x",
        target,
        theirs / ours >= (at_least or 0),
    )


def leaner(work, ours, peer, theirs, at_least):
    """Print how many times less memory we take."""
    ratio = theirs / ours
    target = f"target {at_least:g}x"
    report(
        work, megabytes(ours), peer, megabytes(theirs), f"{ratio:.1f}x", target, ratio >= at_least
    )


def within(work, ours, floor, theirs, at_most=None, show=duration):
    """Print our cost as a multiple of a reference."""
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
    print(f"{work:<58}{text}", flush=True)


def megabytes(size):
    return f"{size / 1e6:.0f} MB"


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
