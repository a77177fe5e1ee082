"""CPU kernels, under the names of their primitives."""

# ruff: noqa: E402
from .. import common

__path__ += common.__path__  # its modules load as this package's own, beside this `_platform`

from ._beta import beta_entropy, beta_kl, beta_log_density, beta_sample, log_gamma_draws
from ._bins import soft_cross_entropy, two_hot_on_bins
from ._choose import choose, sample_rows
from ._entropy import entropy, entropy_gradient, logit_entropy, logit_entropy_gradient, softmax_mean
from ._lattice import lattice
from ._moments import normalized_by, updated_moments
from ._n_step import n_step_sums
from ._noise import noisy_copies, weighted_noise
from ._perturb import perturb
from ._policy import epsilon_greedy, squashed_sample
from ._policy_losses import dpg_losses, ppo_losses, surrogate
from ._projection import mean_of_bins, projected_cross_entropy, two_hot
from ._random import scale_words, threefry, uniform_draw
from ._ranks import rank_counts
from ._ratios import ratio_means
from ._recurrence import recurrence
from ._regression import huber, quantile_losses
from ._rows import log_softmax, log_softmax_gradient
from ._scores import gather_scores, scatter_scores
from ._sort import sort_words
from ._standardize import standardize
from ._take import take_rows
from ._targets import greedy_targets, q_error
from ._token_losses import token_losses
from ._tokens import token_gradient, token_statistics
from ._tree import tree_draw, tree_find, tree_update, tree_write
from ._truncated import truncated_entropy, truncated_log_density, truncated_sample
from ._window_steps import valid_in_windows
from ._windows import draw_goals, rows_to_write, zero_invalid

__all__ = [
    "beta_entropy",
    "beta_kl",
    "beta_log_density",
    "beta_sample",
    "choose",
    "dpg_losses",
    "draw_goals",
    "entropy",
    "entropy_gradient",
    "epsilon_greedy",
    "gather_scores",
    "greedy_targets",
    "huber",
    "lattice",
    "log_gamma_draws",
    "log_softmax",
    "log_softmax_gradient",
    "logit_entropy",
    "logit_entropy_gradient",
    "mean_of_bins",
    "n_step_sums",
    "noisy_copies",
    "normalized_by",
    "perturb",
    "ppo_losses",
    "projected_cross_entropy",
    "q_error",
    "quantile_losses",
    "rank_counts",
    "ratio_means",
    "recurrence",
    "rows_to_write",
    "sample_rows",
    "scale_words",
    "scatter_scores",
    "soft_cross_entropy",
    "softmax_mean",
    "sort_words",
    "squashed_sample",
    "standardize",
    "surrogate",
    "take_rows",
    "threefry",
    "token_gradient",
    "token_losses",
    "token_statistics",
    "tree_draw",
    "tree_find",
    "tree_update",
    "tree_write",
    "truncated_entropy",
    "truncated_log_density",
    "truncated_sample",
    "two_hot",
    "two_hot_on_bins",
    "uniform_draw",
    "updated_moments",
    "valid_in_windows",
    "weighted_noise",
    "zero_invalid",
]
