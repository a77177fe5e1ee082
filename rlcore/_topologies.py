"""The values that a transducer's `topology=` takes, and the arcs that each one stands for.

Every topology is a lattice with a cell for each frame `t` and label position `u`. A blank arc of
duration `d` leads to ``(t + d, u)``, and a label arc to ``(t + d, u + 1)``. Topologies differ in
the durations of these arcs, and in how the joiner's output scores them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlcore_kernels.shared import MAX_DURATION

from . import _checks


def _check_durations(durations: Any, least: int) -> tuple[int, ...]:
    if isinstance(durations, np.ndarray):
        durations = durations.tolist()
    if not isinstance(durations, Sequence) or isinstance(durations, str):
        raise TypeError(f"durations must be a list of ints, got a {type(durations).__name__}")
    checked = tuple([_checks.count("each of durations", d, least) for d in durations])
    if any(d in checked[:i] for i, d in enumerate(checked)):
        raise ValueError(f"durations must all differ, got {checked}")
    if any(d > MAX_DURATION for d in checked):
        raise ValueError(f"durations must be at most {MAX_DURATION}, got {checked}")
    if not any(d > 0 for d in checked):
        raise ValueError(f"durations must include one of {max(least, 1)} or more, got {checked}")
    return checked


def _check_sigma(sigma: Any) -> float:
    checked = _checks.number("sigma", sigma)
    if checked == math.inf:
        raise ValueError("sigma must be finite, got inf")
    return checked


@dataclass(frozen=True)
class TDT:
    """The topology of the token-and-duration transducer (Xu et al. 2023), for `topology=`.

    The joiner's last ``len(durations)`` logits choose how many frames an arc moves on, and the
    others its token. `tdt_loss` describes the lattice.

    Parameters
    ----------
    durations
        Different numbers of frames from 0 to 64, in the order of their logits. One must be above 0.
    sigma
        Subtracted from each token's log-probability, which favours paths of few, long arcs.

    Examples
    --------
    >>> rlcore.losses.TDT([0, 1, 2], sigma=0.05)
    TDT(durations=(0, 1, 2), sigma=0.05)
    """

    durations: Sequence[int]
    sigma: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "durations", _check_durations(self.durations, 0))
        object.__setattr__(self, "sigma", _check_sigma(self.sigma))


@dataclass(frozen=True)
class MultiBlank:
    """The topology of the multi-blank transducer (Xu et al. 2022), for `topology=`.

    It is RNN-T with big blanks beside the usual one: class ``blank - 1 - i`` moves on by
    ``durations[i]`` frames. A path ends with a blank that lands exactly on ``(T, L)``.

    Parameters
    ----------
    durations
        The big blanks' numbers of frames, all different and from 2 to 64.
    sigma
        Subtracted from each class's log-probability, which favours paths of few, long arcs.

    Examples
    --------
    >>> rlcore.losses.MultiBlank([2, 4])
    MultiBlank(durations=(2, 4), sigma=0.0)
    """

    durations: Sequence[int]
    sigma: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "durations", _check_durations(self.durations, 2))
        object.__setattr__(self, "sigma", _check_sigma(self.sigma))


#: What callers may pass as `topology=`.
TopologyLike = str | TDT | MultiBlank


class Topology(NamedTuple):
    """The arcs that leave each cell, and how the joiner's output scores them."""

    #: The frames that each blank arc moves on by, which are at least 1.
    blank_durations: tuple[int, ...]
    #: The same for the label arcs. In TDT these are the durations of the duration logits.
    label_durations: tuple[int, ...]
    #: How many logits, after those of the tokens, choose the duration. Only TDT has any.
    duration_logits: int = 0
    #: How many classes below the blank are blanks too. Blank arc `i` then has class ``blank - i``.
    big_blanks: int = 0
    #: What is subtracted from each arc's score.
    sigma: float = 0.0
    #: Whether a path must end with a blank. If not, a label arc may also land on ``(T, L)``.
    ends_with_blank: bool = True
    #: Whether the label arc of ``(t, u)`` also pays for the blank of ``(t, u + 1)``.
    label_pays_blank: bool = False


RNNT = Topology(blank_durations=(1,), label_durations=(0,))
RNA = Topology(blank_durations=(1,), label_durations=(1,), ends_with_blank=False)
_BY_NAME = {
    "rnnt": RNNT,
    "rna": RNA,
    "modified": RNA,
    "constrained": RNA._replace(label_pays_blank=True),
}


def tdt_topology(durations: Any, sigma: Any) -> Topology:
    checked = _check_durations(durations, 0)
    return Topology(
        blank_durations=tuple([d for d in checked if d > 0]),
        label_durations=checked,
        duration_logits=len(checked),
        sigma=_check_sigma(sigma),
    )


def check_topology(topology: Any) -> Topology:
    """Return the arcs of any value of `topology=`."""
    if isinstance(topology, TDT):
        return tdt_topology(topology.durations, topology.sigma)
    if isinstance(topology, MultiBlank):
        return Topology(
            blank_durations=(1, *topology.durations),
            label_durations=(0,),
            big_blanks=len(topology.durations),
            sigma=topology.sigma,
        )
    if not isinstance(topology, str) or topology not in _BY_NAME:
        raise ValueError(
            f"topology must be one of {', '.join(map(repr, _BY_NAME))}, a TDT(durations) or a "
            f"MultiBlank(durations), got {topology!r:.60}"
        )
    return _BY_NAME[topology]


def check_blank(blank: Any, classes: int, topology: Topology) -> int:
    """Return the blank's class, counted from the start, given the size of the joiner's output.

    A negative `blank` counts from the end of the tokens, which come before any duration logits.
    """
    tokens = classes - topology.duration_logits
    if tokens < 1:
        raise ValueError(
            f"the logits must have a class for each token and then {topology.duration_logits} "
            f"for the durations, got {classes} in all"
        )
    blank = _checks.count("blank", blank, -tokens)
    if blank >= tokens:
        what = "tokens" if topology.duration_logits else "classes"
        raise ValueError(f"blank must be below the {tokens} {what}, got {blank}")
    if blank % tokens < topology.big_blanks:
        raise ValueError(
            f"blank must have the {topology.big_blanks} big blanks' classes below it, got {blank}; "
            "blank=-1 makes it the last class"
        )
    return int(blank % tokens)
