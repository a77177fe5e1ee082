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

    The joiner's last ``len(durations)`` logits choose how many frames to move on by, and the others
    choose the token. Each part has its own softmax. From cell ``(t, u)``, a label of duration `d`
    moves to ``(t + d, u + 1)``, and a blank of duration ``d > 0`` to ``(t + d, u)``. In the losses,
    a path ends with a blank that lands exactly on the end of the sample's frames.

    A topology is a constant to a compiler. Under `jax.jit`, close over it or make it static.

    Parameters
    ----------
    durations : sequence of int
        Different numbers of frames from 0 to 64, in the order of their logits. At least one is
        above 0. Without a 1, some lengths have no path.
    sigma : float, default 0.0
        At least 0. The losses subtract it from each token's log-probability, which favours paths of
        few, long arcs, and so faster decoding. The decoders ignore it.

    Examples
    --------
    >>> topology = rlcore.losses.TDT([0, 1, 2], sigma=0.05)
    >>> logits = np.zeros((1, 4, 2, 5 + 3))  # 5 tokens and 3 durations
    >>> loss = rlcore.losses.rnnt_loss(logits, [[1]], [4], [1], topology=topology, from_logits=True)
    >>> loss.round(2)
    array([5.07])
    """

    durations: Sequence[int]
    sigma: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "durations", _check_durations(self.durations, 0))
        object.__setattr__(self, "sigma", _check_sigma(self.sigma))


@dataclass(frozen=True)
class MultiBlank:
    """The topology of the multi-blank transducer (Xu et al. 2022), for `topology=`.

    It is RNN-T with *big blanks* beside the usual one: class ``blank - 1 - i`` moves on by
    ``durations[i]`` frames. So the default ``blank=0`` is refused; ``blank=-1`` puts all blanks
    last. In the losses, a path ends with a blank that lands exactly on the end of the sample's
    frames.

    A topology is a constant to a compiler. Under `jax.jit`, close over it or make it static.

    Parameters
    ----------
    durations : sequence of int
        The big blanks' numbers of frames, all different and from 2 to 64.
    sigma : float, default 0.0
        At least 0. The losses subtract it from each class's log-probability, which favours paths of
        few, long arcs, and so faster decoding. The decoders ignore it.

    Examples
    --------
    >>> options = {"topology": rlcore.losses.MultiBlank([2, 4]), "blank": -1, "from_logits": True}
    >>> logits = np.zeros((1, 4, 2, 6))  # 3 labels, then the blanks of 4, 2 and 1 frames
    >>> rlcore.losses.rnnt_loss(logits, [[1]], [4], [1], **options).round(2)
    array([3.11])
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
    #: Whether the score of the label arc at ``(t, u)`` includes the blank's at ``(t, u + 1)``.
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
    """Check TDT's two arguments, and return its arcs."""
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
