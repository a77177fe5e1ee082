"""Run benchmarks beside their peers: `tox -e bench`, or `tox -e bench -- replay` for some."""

import argparse
import importlib
import importlib.metadata
import json
import platform
import subprocess
import sys
from pathlib import Path

import harness
from rlcore_kernels.threads import thread_count

TOPICS = (
    "training",
    "small_calls",
    "agent_parts",
    "example",
    "startup",
    "transducer",
    "joiner",
    "decoding",
    "replay",
    "research_replay",
    "distributed",
    "distributions",
    "returns",
    "trees",
    "tokens",
    "output_layer",
    "objectives",
    "mutation",
    "evolution",
)
#: These run only when they are named. `tests/gpu.py` runs those on a GPU.
OTHER_TOPICS = (
    "launch",
    "gpu_logits",
    "gpu_output_layer",
    "gpu_replay",
    "gpu_training",
    "gpu_evolution",
)
PACKAGES = (
    "numpy numba torch jax torchaudio torchrl cpprb flashbax rlax distrax warprnnt_numba ray "
    "stable_baselines3 liger_kernel transformers evosax cmaes"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ", ".join(TOPICS + OTHER_TOPICS)
    parser.add_argument("topics", nargs="*", metavar="topic", help=f"any of {choices}")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the results, for page.py")
    options = parser.parse_args()
    topics = options.topics or TOPICS
    if unknown := set(topics) - {*TOPICS, *OTHER_TOPICS}:
        parser.error(f"unknown topics {sorted(unknown)}; choose from {choices}")
    for topic in topics if options.save else ():  # or one that fails would leave old results
        (options.save / f"{topic}.json").unlink(missing_ok=True)
    if len(topics) == 1:
        print(f"\n{topics[0]}")
        importlib.import_module(f"bench_{topics[0]}").main()
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{topics[0]}.json").write_text(json.dumps(harness.RESULTS))
        return bool(harness.MISSES)
    print(f"Python {platform.python_version()}, {platform.machine()}, {thread_count()} threads")
    print(
        ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES.split()),
        flush=True,
    )
    # A process each, so that no topic inherits another's heap.
    command = [sys.executable, __file__, *([f"--save={options.save}"] if options.save else [])]
    return max(abs(subprocess.call([*command, topic])) for topic in topics)


if __name__ == "__main__":
    sys.exit(main())
