"""Test and benchmark rlcore on a GPU, in parts of under ten minutes each, the most telling first.

It runs the checkout as it is, and needs no install, tox or network. A missing GPU, a missing
numba-cuda and a kernel that does not compile are all failures. Arguments that it does not know go
to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = {
    "kernels": "each kernel against its definition, streams, and CUDA graphs",
    "benchmarks": "RNN-T, TDT, tokens, replay, training steps and OpenES, beside their rivals",
    "torch": "the rest of the suite on Torch",
    "cupy": "the same on CuPy",
    "jax": "the same on JAX",
    "sanitizer": "each kernel under compute-sanitizer, if that is installed",
}
_WORKERS = "-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"
_EVERY_KERNEL = (
    "tests/hardware/test_gpu.py::test_kernel_runs_and_equals_its_definition",
    "tests/hardware/test_gpu.py::test_the_lattice_of_every_topology",
)


def commands(part, pytest_arguments, rehearse):
    """Yield the commands of a part, each with its own environment variables."""
    python = [sys.executable, *(["tests/cuda/rehearse.py"] if rehearse else [])]
    pytest = [*python, "-m", "pytest", "-q", *pytest_arguments]
    in_parallel = [*pytest, *(("-m", "not at_scale") if rehearse else _WORKERS)]
    if part == "kernels":
        yield [*python, "-m", "rlcore"], {}
        yield [*in_parallel, "tests/hardware"], {"RLCORE_BACKEND": "cupy"} if rehearse else {}
    elif part == "benchmarks":
        for topic in ("logits", "output_layer", "replay", "training", "evolution"):
            yield [*python, "benchmarks/run.py", f"gpu_{topic}"], {}
    elif part != "sanitizer":
        only_list = ["--collect-only", "-q"] if rehearse and part != "cupy" else []
        yield [*in_parallel, *only_list, "--ignore=tests/hardware"], {"RLCORE_BACKEND": part}
    elif shutil.which("compute-sanitizer") and not rehearse:
        # Without Torch's cache each array is an allocation, whose bounds the sanitizer knows.
        variables = {"RLCORE_BACKEND": "torch", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        for tool in ("memcheck", "racecheck"):
            sanitizer = "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"
            yield [*sanitizer, "--report-api-errors=no", *pytest, *_EVERY_KERNEL], variables
    else:
        print("compute-sanitizer was not run")


def main():
    listing = "".join(f"\n  {name:<12}{text}" for name, text in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all in turn")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with stand-ins")
    options, pytest_arguments = parser.parse_known_args()
    folders = [
        ROOT,
        ROOT / "tests",
        ROOT / "backends",
        ROOT / "kernels",
        os.environ.get("PYTHONPATH"),
    ]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "JAX_PLATFORMS": "cpu" if options.rehearse else "cuda,cpu",
        "RLCORE_TEST_GPU": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the workers share one GPU
    }
    failed = []
    for part in options.part or PARTS:
        print(f"\n== {part}", flush=True)
        for command, variables in commands(part, pytest_arguments, options.rehearse):
            if subprocess.call(command, cwd=ROOT, env=environment | variables):
                failed.append(part)
    return f"failed: {', '.join(dict.fromkeys(failed))}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
