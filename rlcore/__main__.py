"""`python -m rlcore`: list the backends, devices and kernel paths on this machine."""

import argparse

from rlcore_backends import report

from . import __version__


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlcore", description=__doc__.partition(": ")[2])
    parser.parse_args()
    try:
        print(f"rlcore {__version__}\n{report(everything=True)}")
    except ValueError as error:
        parser.exit(1, f"rlcore: {error}\n")


if __name__ == "__main__":
    main()
