"""`python -m rlcore`: list the backends, devices and kernel paths on this machine."""

import argparse
import itertools
from collections.abc import Iterator

from rlcore_backends import Backend, report, with_kernels
from rlcore_kernels import cuda_failures

from . import __version__
from ._primitives.cases import CASES, Case

# Just beyond a vector, a warp and a block, and then long. Each place in the list has its own seed.
_SIZES = (1, 17, 33, 257, 1100, 1100)


def _dtypes(be: Backend, case: Case) -> Iterator[str]:
    for name in case.dtypes:
        try:
            if be.dtype_name(be.dtype(name)) == name:
                yield name
        except (AttributeError, TypeError):  # the library lacks it
            continue


def _problem(be: Backend, case: Case) -> str | None:
    name = case.primitive.name
    for dtype, (seed, size) in itertools.product(_dtypes(be, case), enumerate(_SIZES)):
        try:
            case.compare(be, seed, size, dtype)
        except Exception as error:  # whatever it is, the other kernels are still worth checking
            return f"{name} in {dtype} at size {size}: {str(error).strip()}"
        # A CUDA kernel that fails to compile is replaced by its definition, which of course agrees.
        if be.platform == "cuda" and name in cuda_failures:
            return f"{name}: {cuda_failures[name]}"
    return None


def check() -> bool:
    """Compare every kernel with its definition on each device, and say whether all agree."""
    backends = with_kernels()
    all_agree = True
    for be in backends:
        print(
            f"{be.name} on {be.platform if be.device is None else be.device}: ", end="", flush=True
        )
        cases = [case for case in CASES.values() if case.primitive.kernel(be)]
        cases = [case for case in cases if not (be.compiles and case.primitive.eager_only)]
        problems = list(filter(None, (_problem(be, case) for case in cases)))
        print(f"{len(cases) - len(problems)} of {len(cases)} kernels agree", *problems, sep="\n  ")
        all_agree = all_agree and not problems
    if not backends:
        print("no kernel can run here")
    return all_agree and bool(backends)


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlcore", description=__doc__.partition(": ")[2])
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compare every kernel with its portable definition on each device",
    )
    args = parser.parse_args()
    try:
        print(f"rlcore {__version__}\n{report(everything=True)}")
    except ValueError as error:
        parser.exit(1, f"rlcore: {error}\n")
    if args.check:
        print()
        parser.exit(0 if check() else 1)


if __name__ == "__main__":
    main()
