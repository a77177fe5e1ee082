"""The inputs of the `cases` for distributions on an interval."""

from typing import Any

import numpy as np

from rlcore_backends import Array
from rlcore_kernels.shared import GAMMA_BOOST, UNIFORM_STEPS

from .loss_cases import Arguments


def _concentrations(rng: Any, size: int) -> Array:
    return rng.choice([0.25, 1, 1, 1.5, 5.75, 6, 20], (2, 3, size))


def _bounds(rng: Any, size: int) -> tuple[Array, Array]:
    low = rng.choice([-1.0, 0, 2], (3, size))
    return low, low + rng.choice([1, 4], (3, size))


def _actions(rng: Any, low: Array, high: Array) -> Array:
    """Some are on a bound, and some outside."""
    return low + (high - low) * rng.integers(-1, 18, low.shape) / 16


def _uniforms(rng: Any, *shape: int) -> Array:
    return rng.integers(UNIFORM_STEPS, size=shape) / UNIFORM_STEPS


def beta_log_density(rng: Any, size: int) -> Arguments:
    bounds = _bounds(rng, size)
    return (*_concentrations(rng, size), _actions(rng, *bounds), *bounds), {}


def beta_entropy(rng: Any, size: int) -> Arguments:
    return (*_concentrations(rng, size), *_bounds(rng, size)), {}


def beta_kl(rng: Any, size: int) -> Arguments:
    return (*_concentrations(rng, size), *_concentrations(rng, size)), {}


def log_gamma_draws(rng: Any, size: int) -> Arguments:
    noise = rng.normal(size=(3, size)), _uniforms(rng, GAMMA_BOOST, 3, size)
    return (_concentrations(rng, size)[0], *noise), {}


def beta_sample(rng: Any, size: int) -> Arguments:
    noise = rng.normal(size=(2, 3, size)), _uniforms(rng, GAMMA_BOOST, 2, 3, size)
    margins = np.array(2.0**-23), np.array(1e-30)
    return (*_concentrations(rng, size), *_bounds(rng, size), *noise, *margins), {}


def truncated_entropy(rng: Any, size: int) -> Arguments:
    """Means lie inside, on a bound, or many deviations outside."""
    mean, std = rng.integers(-12, 24, (3, size)) / 4, rng.choice([0.25, 1, 64], (3, size))
    return (mean, std, *_bounds(rng, size)), {}


def truncated_log_density(rng: Any, size: int) -> Arguments:
    (mean, std, *bounds), _ = truncated_entropy(rng, size)
    return (mean, std, _actions(rng, *bounds), *bounds), {}


def truncated_sample(rng: Any, size: int) -> Arguments:
    return (*truncated_entropy(rng, size)[0], _uniforms(rng, 3, size)), {}
