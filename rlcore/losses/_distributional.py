"""Losses on categorical distributions of returns: C51, D4PG's critic and soft labels."""

import math

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, all_frozen, as_rows, optional_arg, shaped
from .._compile import fused
from .._primitives.projection import project, projected_cross_entropy, soft_cross_entropy
from .._primitives.softmax import softmax_mean
from ..distributions._discrete import check_mask
from ._quantile import quantile_q_learning  # noqa: F401  (released pickles look for it here)
from ._transforms import check_atoms
from ._value import check_actions, check_reward_and_discount

_project = fused(project)


def categorical_l2_project(z_p: ArrayLike, probs: ArrayT, z_q: ArrayLike) -> ArrayT:
    """Project a categorical distribution onto other atoms, as C51 does (Bellemare et al. 2017).

    Each mass is split between the atoms ``low <= z <= high`` on either side of its position `z`.
    The share of `high` is ``(z - low) / (high - low)``. A mass beyond the first or last atom goes
    wholly to that atom.

    On NumPy, CuPy, Torch and JAX, it never compares all pairs of atoms. On a GPU its array code
    adds with the library's atomics, so the last bits can vary between runs.

    Gradients: `z_p`, `probs` and `z_q` all carry gradient.

    Parameters
    ----------
    z_p : array (P,) or (..., P)
        The positions of the `P` masses, in any order.
    probs : array (..., P)
        The masses. The leading axes are batch axes.
    z_q : array (Q,)
        The `Q` new atoms: strictly increasing, though not necessarily evenly.

    Returns
    -------
    projected : array (..., Q)
        The masses on `z_q`, in the float dtype of `probs`.

    Examples
    --------
    >>> rlcore.losses.categorical_l2_project([0.25, 7.0], [0.5, 0.5], z_q=[0.0, 1.0, 2.0])
    array([0.375, 0.125, 0.5  ], dtype=float32)
    """
    be = resolve(z_p, probs, z_q)
    z_p, masses, z_q = _checks.floats(be, z_p=z_p, probs=probs, z_q=z_q)
    shape = _checks.classes("probs", masses).shape
    z_p = _checks.row_or_broadcast(be, "z_p", z_p, shape)
    projected = _project(be, z_p, masses, check_atoms(be, "z_q", z_q))
    return be.asarray(projected, _checks.result_dtype(be, probs))


@fused
def _cross_entropy(be: Backend, logits: Array, labels: Array) -> Array:
    return soft_cross_entropy(be, logits, labels)[0]


def categorical_cross_entropy(labels: ArrayLike, logits: ArrayT) -> ArrayT:
    """Return the cross-entropy to soft labels, such as two-hot targets or a search policy.

    ``-sum(labels / sum(labels) * log_softmax(logits))``

    Gradients: `labels` and `logits` both carry gradient. Stop that of a target yourself.

    Parameters
    ----------
    labels : array (..., N)
        The weights of `N` classes, at least 0. They are divided by their sum, so they may be visit
        counts. A row of zeros gives 0.
    logits : array (..., N)
        They may be ``-inf`` where the label is 0. The leading axes are batch axes.

    Returns
    -------
    losses : array (...)
        One for each row. Nothing is reduced.

    Examples
    --------
    >>> visits = [3, 1, 0]
    >>> float(rlcore.losses.categorical_cross_entropy(visits, logits=[0.0, 0.0, -np.inf]))
    0.6931...
    """
    be = resolve(labels, logits)
    scores, labels = _checks.floats(be, logits=logits, labels=labels)
    _, labels = _checks.like_first(be, 1, logits=_checks.classes("logits", scores), labels=labels)
    losses = _cross_entropy(be, scores, labels)
    # A bad label makes its row NaN, so the labels need to be read again only then.
    if (known := be.known(be.asarray(losses))) is not None and np.count_nonzero(np.isnan(known)):
        _checks.in_range(be, "labels", labels, 0, math.inf)
    return losses


@fused
def _categorical_td_loss(
    be: Backend,
    atoms_tm1: Array,
    logits_tm1: Array,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
    *,
    stop: bool,
) -> Array:
    """Return C51's loss for a problem with a single action."""
    batch = tuple(logits_tm1.shape[:-1])
    a_tm1, selector = be.full(batch, 0, be.index), be.full((*batch, 1), 0, r_t.dtype)
    logits_tm1, logits_t = (be.reshape(x, (*batch, 1, x.shape[-1])) for x in (logits_tm1, logits_t))
    arrays = atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t, selector
    return _c51_loss(be, *arrays, None, stop=stop)


def categorical_td_learning(
    v_atoms_tm1: ArrayLike,
    v_logits_tm1: ArrayT,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    v_atoms_t: ArrayLike,
    v_logits_t: ArrayLike,
    stop_target_gradients: bool = True,
) -> ArrayT:
    """Return the loss of a categorical critic, as in D4PG (Barth-Maron et al. 2018).

    It is the cross-entropy to the projected target::

        target = project(r_t + discount_t * v_atoms_t, softmax(v_logits_t), v_atoms_tm1)
        loss = -sum(target * log_softmax(v_logits_tm1))

    Here `project` is `categorical_l2_project`, which clips the target to the range of the atoms.

    Gradients: only `v_logits_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t`, `v_logits_t` and both sets of atoms do too.

    Parameters
    ----------
    v_atoms_tm1 : array (N,)
        The `N` returns on which the predicted distribution lies, strictly increasing.
    v_logits_tm1 : array (..., N)
        The logits at the step's start. The leading axes are batch axes.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    v_atoms_t : array (M,)
        The `M` returns on which the next distribution lies, strictly increasing. Usually they are
        `v_atoms_tm1`.
    v_logits_t : array (..., M)
        The logits at the step's end, usually from the target network.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.

    Returns
    -------
    losses : array (...)
        One for each transition. Nothing is reduced.

    Examples
    --------
    A final reward of 1, to which the critic gave a probability of 0.8:

    >>> atoms, logits = np.array([0.0, 1.0]), np.log([0.2, 0.8])
    >>> float(rlcore.losses.categorical_td_learning(atoms, logits, 1.0, 0.0, atoms, logits))
    0.2231...
    """
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    be = resolve(v_atoms_tm1, v_logits_tm1, r_t, discount_t, v_atoms_t, v_logits_t)
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t = _checks.floats(
        be,
        v_atoms_tm1=v_atoms_tm1,
        v_logits_tm1=v_logits_tm1,
        r_t=r_t,
        discount_t=discount_t,
        v_atoms_t=v_atoms_t,
        v_logits_t=v_logits_t,
    )
    *batch, size = _checks.classes("v_logits_tm1", logits_tm1).shape
    _checks.has_shape("v_atoms_tm1", check_atoms(be, "v_atoms_tm1", atoms_tm1), (size,))
    if atoms_t is not atoms_tm1:
        check_atoms(be, "v_atoms_t", atoms_t)
    logits_t = _checks.broadcast(be, "v_logits_t", logits_t, (*batch, atoms_t.shape[0]), exact=1)
    r_t, discount_t = check_reward_and_discount(be, r_t, discount_t, tuple(batch))
    arrays = atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t
    return _categorical_td_loss(be, *arrays, stop=stop)


@fused
def _c51_loss(
    be: Backend,
    atoms_tm1: Array,
    logits_tm1: Array,
    a_tm1: Array,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
    q_t_selector: Array,
    mask: Array,
    *,
    stop: bool,
) -> Array:
    """Without a `q_t_selector`, the means of the next distributions select the next action."""
    if q_t_selector is None:
        (means,) = softmax_mean(be, as_rows(be, logits_t), atoms_t)
        q_t_selector = shaped(be, means, logits_t.shape[:-1])
    atoms_tm1, r_t, discount_t, atoms_t, logits_t = all_frozen(
        be, stop, atoms_tm1, r_t, discount_t, atoms_t, logits_t
    )
    transition = a_tm1, r_t, discount_t, atoms_t, logits_t, be.stop_gradient(q_t_selector)
    return projected_cross_entropy(be, logits_tm1, atoms_tm1, *transition, *optional_arg(mask))[0]


def _check_c51(
    be: Backend,
    atoms_tm1: Array,
    logits_tm1: Array,
    a_tm1: ArrayLike,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
) -> tuple[Array, ...]:
    """Return `a_tm1` as indices, `r_t`, `discount_t` and `logits_t`, all shaped for the batch."""
    shape = tuple(_checks.classes("q_logits_tm1", logits_tm1, 2).shape)
    batch, num_actions = shape[:-2], shape[-2]
    check_atoms(be, "q_atoms_tm1", atoms_tm1)
    _checks.has_shape("q_atoms_tm1", atoms_tm1, shape[-1:])
    if atoms_t is not atoms_tm1:
        check_atoms(be, "q_atoms_t", atoms_t)
    shape_t = (*batch, num_actions, atoms_t.shape[0])
    logits_t = _checks.broadcast(be, "q_logits_t", logits_t, shape_t, exact=2)
    r_t, discount_t = check_reward_and_discount(be, r_t, discount_t, batch)
    return check_actions(be, "a_tm1", a_tm1, batch, num_actions), r_t, discount_t, logits_t


def categorical_q_learning(
    q_atoms_tm1: ArrayLike,
    q_logits_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_atoms_t: ArrayLike,
    q_logits_t: ArrayLike,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Return C51's cross-entropy to the projected target (Bellemare et al. 2017).

    The next action `a_t` is the legal one whose distribution has the highest mean::

        target = project(r_t + discount_t * q_atoms_t, softmax(q_logits_t[a_t]), q_atoms_tm1)
        loss = -sum(target * log_softmax(q_logits_tm1[a_tm1]))

    Here `project` is `categorical_l2_project`, which clips the target to the range of the atoms.

    Gradients: only `q_logits_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t`, `q_logits_t` and both sets of atoms do too.

    Parameters
    ----------
    q_atoms_tm1 : array (N,)
        The `N` returns on which the predicted distributions lie, strictly increasing.
    q_logits_tm1 : array (..., A, N)
        The logits of each of `A` actions at the step's start. The leading axes are batch axes.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    q_atoms_t : array (M,)
        The `M` returns on which the next distributions lie, strictly increasing. Usually they are
        `q_atoms_tm1`.
    q_logits_t : array (..., A, M)
        The logits at the step's end, usually from the target network.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions at the step's end. Where none is legal, the next value is 0.

    Returns
    -------
    losses : array (...)
        One for each transition. Nothing is reduced.

    Examples
    --------
    The first action earns a final reward of 1, to which it gave a probability of 0.8:

    >>> atoms, logits = np.array([0.0, 1.0]), np.log([[0.2, 0.8], [0.5, 0.5]])
    >>> float(rlcore.losses.categorical_q_learning(atoms, logits, 0, 1.0, 0.0, atoms, logits))
    0.2231...
    """
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    be = resolve(a_tm1, mask, q_atoms_tm1, q_logits_tm1, r_t, discount_t, q_atoms_t, q_logits_t)
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t = _checks.floats(
        be,
        q_atoms_tm1=q_atoms_tm1,
        q_logits_tm1=q_logits_tm1,
        r_t=r_t,
        discount_t=discount_t,
        q_atoms_t=q_atoms_t,
        q_logits_t=q_logits_t,
    )
    a_tm1, r_t, discount_t, logits_t = _check_c51(
        be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t
    )
    mask = check_mask(be, mask, logits_t.shape[:-1])
    return _c51_loss(
        be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t, None, mask, stop=stop
    )


def categorical_double_q_learning(
    q_atoms_tm1: ArrayLike,
    q_logits_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_atoms_t: ArrayLike,
    q_logits_t: ArrayLike,
    q_t_selector: ArrayLike,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Return C51's loss (Bellemare et al. 2017), with the next action of double Q-learning.

    The next action `a_t` is the legal one with the highest `q_t_selector`::

        target = project(r_t + discount_t * q_atoms_t, softmax(q_logits_t[a_t]), q_atoms_tm1)
        loss = -sum(target * log_softmax(q_logits_tm1[a_tm1]))

    Here `project` is `categorical_l2_project`, which clips the target to the range of the atoms.

    Gradients: only `q_logits_tm1` carries gradient. With ``stop_target_gradients=False``, `r_t`,
    `discount_t`, `q_logits_t` and both sets of atoms do too. `q_t_selector` never does.

    Parameters
    ----------
    q_atoms_tm1 : array (N,)
        The `N` returns on which the predicted distributions lie, strictly increasing.
    q_logits_tm1 : array (..., A, N)
        The logits of each of `A` actions at the step's start. The leading axes are batch axes.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    q_atoms_t : array (M,)
        The `M` returns on which the next distributions lie, strictly increasing. Usually they are
        `q_atoms_tm1`.
    q_logits_t : array (..., A, M)
        The logits at the step's end, usually from the target network.
    q_t_selector : array (..., A)
        The Q values at the step's end that select the next action, usually the means of the online
        network's distributions.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions at the step's end. Where none is legal, the next value is 0.

    Returns
    -------
    losses : array (...)
        One for each transition. Nothing is reduced.

    Examples
    --------
    The selector picks the second action, so the target is its distribution, ``[0.5, 0.5]``:

    >>> atoms, logits = np.array([0.0, 1.0]), np.log([[0.2, 0.8], [0.5, 0.5]])
    >>> loss = rlcore.losses.categorical_double_q_learning(
    ...     atoms, logits, 0, 0.0, 1.0, atoms, logits, q_t_selector=[0.0, 1.0]
    ... )
    >>> float(loss)
    0.9162...
    """
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    be = resolve(
        a_tm1, mask, q_atoms_tm1, q_logits_tm1, r_t, discount_t, q_atoms_t, q_logits_t, q_t_selector
    )
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t, selector = _checks.floats(
        be,
        q_atoms_tm1=q_atoms_tm1,
        q_logits_tm1=q_logits_tm1,
        r_t=r_t,
        discount_t=discount_t,
        q_atoms_t=q_atoms_t,
        q_logits_t=q_logits_t,
        q_t_selector=q_t_selector,
    )
    a_tm1, r_t, discount_t, logits_t = _check_c51(
        be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t
    )
    selector = _checks.broadcast(be, "q_t_selector", selector, logits_t.shape[:-1], exact=1)
    mask = check_mask(be, mask, selector.shape)
    return _c51_loss(
        be,
        atoms_tm1,
        logits_tm1,
        a_tm1,
        r_t,
        discount_t,
        atoms_t,
        logits_t,
        selector,
        mask,
        stop=stop,
    )
