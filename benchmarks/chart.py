"""Draw the manual's chart from a run's output: `python benchmarks/chart.py < output.txt`."""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "benchmarks.png"
PEERS = (
    "torchaudio|cpprb|TorchRL|flashbax|distrax|torch.distributions|rlax|stable-baselines3|"
    "by hand, with take|by hand"
)
LINE = re.compile(rf"(.*?) +[\d.e+]+ (?:µs|ms|s)  ({PEERS}).*? ([\d.]+)x ")


def results(lines):
    """Yield a label and a ratio for each race with a peer. A lone word names the topic."""
    topic = ""
    for line in lines:
        if line.strip().isidentifier():
            topic = line.strip()
        elif match := LINE.match(line):
            work = re.sub(r" \([\d,]+ steps/s\)", "", match[1])
            yield f"{topic}: {work}, against {match[2]}", float(match[3])


def main():
    labels, ratios = zip(*results(sys.stdin), strict=True)
    axes = Figure(figsize=(9, 0.19 * len(labels) + 0.8), layout="constrained").subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios], padding=2, fontsize=8)
    axes.set(xscale="log", xlim=(0.25, 2 * max(ratios)), xlabel="times as fast as the peer")
    axes.set(ylim=(len(labels) - 0.3, -0.7))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params("y", labelsize=8, length=0)
    axes.figure.savefig(PICTURE)


if __name__ == "__main__":
    main()
