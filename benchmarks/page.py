"""Rewrite the tables and the chart of docs/performance.md from the results of one run.

    tox -e bench -- --save /tmp/results
    .tox/bench/bin/python benchmarks/page.py /tmp/results

In the page, a comment such as `<!-- replay: time -->` names the topic and the cost of the table
that follows it.
"""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from harness import COSTS, multiple

DOCS = Path(__file__).parents[1] / "docs"
MARKED_TABLE = re.compile(r"(<!-- (\w+): (\w+) -->)\n+(?:\|.*\n)*\n*")


def table(results, cost):
    lines = [f"| Work | Rival | Their {cost} | Our {cost} | Ratio |", "|---|---|--:|--:|--:|"]
    for result in results:
        theirs, ours = result["theirs"], result["ours"]
        ratio = multiple(theirs / ours)
        if round(theirs / ours, 2) < 1:
            ratio = f"**{ratio}**"
        cells = result["work"], result["rival"], COSTS[cost](theirs), COSTS[cost](ours), ratio
        lines.append(f"| {' | '.join(cells)} |")
    return "".join(f"{line}\n" for line in lines)


def draw_chart(ratios):
    """Draw a line of dots for each topic, with one dot for each race."""
    axes = Figure(figsize=(8, 0.3 * len(ratios) + 0.7), layout="constrained").subplots()
    for topic, values in ratios.items():
        colours = ["tab:blue" if round(ratio, 2) >= 1 else "tab:red" for ratio in values]
        axes.scatter(values, [topic.replace("_", " ")] * len(values), 22, colours, alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the rival's time over ours")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(alpha=0.2)
    axes.invert_yaxis()
    axes.figure.savefig(DOCS / "images" / "benchmarks.png")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    results = {}
    for path in parser.parse_args().folder.glob("*.json"):
        for result in json.loads(path.read_text()):
            results.setdefault((path.stem, result["cost"]), []).append(result)
    page = (DOCS / "performance.md").read_text("utf-8")
    marked = [match.group(2, 3) for match in MARKED_TABLE.finditer(page)]
    if unmatched := set(marked) ^ set(results):
        parser.error(f"these are in only one of the page and the results: {sorted(unmatched)}")
    page = MARKED_TABLE.sub(lambda x: f"{x[1]}\n\n{table(results[x.group(2, 3)], x[3])}\n", page)
    (DOCS / "performance.md").write_text(page, "utf-8")
    draw_chart(
        {
            topic: [x["theirs"] / x["ours"] for x in results[topic, cost]]
            for topic, cost in marked
            if cost == "time"
        }
    )


if __name__ == "__main__":
    main()
