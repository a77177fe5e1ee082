"""Selection by fitness, and the step from one generation to the next."""

import collections
import functools

import numpy as np
import pytest
import scipy.stats
import torch

from rlcore import evolution
from rlcore.mutation import ERLMutation
from support import assert_equal, assert_fits, assert_follows, host

KEY = np.uint32([0, 1])


@pytest.mark.parametrize("as_host_data", [False, True])
def test_selection_ranks_nan_last_and_shares_ties(lib, as_host_data):
    fitness = [np.nan, 2.0, -np.inf, 2.0, 5.0]
    fitness = fitness if as_host_data else lib(fitness)
    assert_equal(evolution.elite_select(fitness, 5), np.array([4, 1, 3, 2, 0]))
    assert_fits(
        evolution.tournament_select(fitness, KEY, 20_000, tournament_size=2), [1, 6, 3, 6, 9]
    )


def test_a_generation_keeps_elites_selects_and_takes_in_the_actor(lib):
    population = {"w": lib(np.arange(1.0, 201)[:, None, None] * np.ones((4, 5))), "step": lib(7)}
    fitness = np.where(np.arange(200) == 150, np.nan, np.arange(200.0))
    actor = {"w": np.full((4, 5), -1.0), "step": np.array(0)}
    step = functools.partial(
        evolution.next_generation, population, lib(fitness), KEY, num_elites=3, actor=actor
    )
    children = host(step(mutation=ERLMutation(matrix_prob=1.0)))
    assert_equal(children["w"][-3:], host(population)["w"][-3:])
    assert (children["w"][150] == -1).all()
    assert children["step"] == 7
    others = np.delete(children["w"][:-3], 150, axis=0)
    parents = np.median(others, axis=(1, 2))
    assert ((others != parents[:, None, None]).sum(axis=(1, 2)) == 2).all()
    assert_follows(parents / 200, scipy.stats.beta(3, 1))
    crossed = host(step(mutation=None, crossover=evolution.uniform_crossover))["w"]
    assert collections.Counter(len(np.unique(w)) for w in crossed).most_common(1)[0][0] == 2


POPULATION = {"a": np.ones((3, 2, 2)), "b": {"c": np.ones((3, 2))}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evolution.elite_select([1, 2], 3), "n must be at most"),
        (
            lambda: evolution.next_generation(
                POPULATION, [1, 2, 3], KEY, num_elites=3, actor=POPULATION
            ),
            "num_elites must be at most 2",
        ),
        (
            lambda: evolution.next_generation(
                POPULATION, [1, 2, 3], KEY, crossover=lambda first, second, keys: first
            ),
            "crossover must return a pair of populations",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_fitness_may_be_a_list_of_scores_that_carry_gradient():
    population, scores = torch.eye(3), torch.tensor([2.0, 3.0, 1.0], requires_grad=True)
    expected = evolution.next_generation(population, [2, 3, 1], KEY)
    assert_equal(evolution.next_generation(population, list(scores), KEY), expected)


def actor_critic():
    encoder = torch.nn.Linear(4, 4)
    heads = {name: torch.nn.Sequential(encoder, torch.nn.Linear(4, 2)) for name in ("pi", "value")}
    return torch.nn.ModuleDict(heads)


def test_a_shared_encoder_evolves_once_and_stays_shared():
    model = actor_critic()
    population = evolution.stack(dict(actor_critic().named_parameters()) for _ in range(4))
    population = evolution.next_generation(population, [0, 1, 2, 3], KEY)
    member = evolution.get_member(population, 0)
    model.load_state_dict(member, strict=False)
    assert_equal(model["value"][0].weight, member["pi.0.weight"])
