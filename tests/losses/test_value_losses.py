"""What temporal-difference errors do at the edges."""

import numpy as np
import pytest

from rlcore import losses
from support import assert_close
from table import ROWS

NAN, INF = np.nan, np.inf
VALUE_LOSSES = [row for row in ROWS if "discount_t" in row.arguments()]


@pytest.mark.parametrize("row", VALUE_LOSSES, ids=lambda row: row.name)
def test_a_discount_of_zero_ignores_the_next_values(lib, row):
    arguments = {**row.arguments(), "discount_t": np.zeros(3)}
    later = (
        "v_t",
        "q_t",
        "q_t_value",
        "q_t_selector",
        "q_logits_t",
        "dist_q_t",
        "dist_q_t_selector",
    )
    spoilt = {name: x * NAN if name in later else x for name, x in arguments.items()}
    assert_close(row(lib(spoilt)), row.expected(arguments))


def test_next_states_without_a_legal_action_are_worth_zero(lib):
    errors = losses.q_learning(
        lib(np.zeros((3, 2))),
        [0, 0, 0],
        1.0,
        0.5,
        lib([[4, NAN], [4, 4], [4, NAN]]),
        mask=[[1, 0], [0, 0], [1, 1]],
    )
    assert_close(errors, np.array([3, 1, NAN]))
    assert_close(
        losses.expected_sarsa(lib([0.0, 0]), 0, 0.0, 1.0, lib([2, -INF]), lib([1.0, 0])), 2.0
    )


def test_a_negative_huber_delta_is_refused():
    with pytest.raises(ValueError, match="delta must be at least 0"):
        losses.huber_loss([1], -1)


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(("position", "slope"), [(-2, 1), (-1, 1), (0, 2), (2, 8)])
def test_a_mass_on_an_atom_has_the_slope_from_below_or_from_inside(lib, position, slope):
    atoms, values = lib([-2.0, -1, 0, 1, 2]), lib([1.0, 2, 4, 8, 16])

    def mean(z_p):
        return (losses.categorical_l2_project(z_p, lib([1.0]), atoms) * values).sum()

    assert_close(lib.grad(mean)(lib([float(position)])), np.array([slope]))
