"""Value, policy, language-model and transducer losses.

A function that rlax also has keeps rlax's name, argument order and meaning, and adds batch axes.
Value losses are not reduced. `mask` marks legal actions, and `valid` the steps or tokens that
count.
"""

from .._topologies import TDT, MultiBlank
from ._advantages import group_advantages, normalize_advantages, token_gae
from ._distributional import (
    categorical_cross_entropy,
    categorical_double_q_learning,
    categorical_l2_project,
    categorical_q_learning,
    categorical_td_learning,
)
from ._dpo import dpo_loss
from ._gradients import clip_gradient, dpg_loss
from ._grpo import grpo_loss, kl_estimate
from ._linear import linear_token_log_probs
from ._mean import masked_mean
from ._policy import (
    clipped_surrogate_pg_loss,
    clipped_value_loss,
    entropy_loss,
    policy_gradient_loss,
)
from ._ppo import ppo_loss, ratio_statistics
from ._quantile import quantile_q_learning
from ._regression import expectile_loss, huber_loss, l2_loss, quantile_regression_loss
from ._rollouts import rollout_weights
from ._squashing import signed_expm1, signed_hyperbolic, signed_logp1, signed_parabolic
from ._tokens import token_entropy, token_log_probs
from ._transducer.band import gather_band, transducer_band
from ._transducer.losses import rna_loss, rna_loss_and_grad, rnnt_loss, rnnt_loss_and_grad
from ._transducer.paths import transducer_align, transducer_lattice
from ._transducer.pruned import pruned_transducer_align, pruned_transducer_loss
from ._transducer.simple import simple_transducer_loss
from ._transducer.tdt import tdt_loss
from ._transducer.tiled import tiled_transducer_align, tiled_transducer_loss
from ._transforms import (
    transform_from_2hot,
    transform_from_hl_gauss,
    transform_to_2hot,
    transform_to_hl_gauss,
)
from ._value import double_q_learning, expected_sarsa, q_learning, sarsa, td_learning

__all__ = [
    "TDT",
    "MultiBlank",
    "categorical_cross_entropy",
    "categorical_double_q_learning",
    "categorical_l2_project",
    "categorical_q_learning",
    "categorical_td_learning",
    "clip_gradient",
    "clipped_surrogate_pg_loss",
    "clipped_value_loss",
    "double_q_learning",
    "dpg_loss",
    "dpo_loss",
    "entropy_loss",
    "expected_sarsa",
    "expectile_loss",
    "gather_band",
    "group_advantages",
    "grpo_loss",
    "huber_loss",
    "kl_estimate",
    "l2_loss",
    "linear_token_log_probs",
    "masked_mean",
    "normalize_advantages",
    "policy_gradient_loss",
    "ppo_loss",
    "pruned_transducer_align",
    "pruned_transducer_loss",
    "q_learning",
    "quantile_q_learning",
    "quantile_regression_loss",
    "ratio_statistics",
    "rna_loss",
    "rna_loss_and_grad",
    "rnnt_loss",
    "rnnt_loss_and_grad",
    "rollout_weights",
    "sarsa",
    "signed_expm1",
    "signed_hyperbolic",
    "signed_logp1",
    "signed_parabolic",
    "simple_transducer_loss",
    "td_learning",
    "tdt_loss",
    "tiled_transducer_align",
    "tiled_transducer_loss",
    "token_entropy",
    "token_gae",
    "token_log_probs",
    "transducer_align",
    "transducer_band",
    "transducer_lattice",
    "transform_from_2hot",
    "transform_from_hl_gauss",
    "transform_to_2hot",
    "transform_to_hl_gauss",
]
