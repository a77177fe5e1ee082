"""Returns and advantages of trajectories, in Gymnasium's vocabulary.

All arrays have one shape, ``(T, ...)``, with time first unless `axis` says otherwise.
``next_values[t]`` is the value of the observation that step `t` led to, which after a truncation is
the episode's true last one. A terminated step neither bootstraps nor takes anything from later
steps. A truncated step, like the last one, bootstraps but takes nothing from later steps.

Steps that are not `valid` are as if cut out of the sequence. They may hold anything, take no
discount and give 0. The last valid step bootstraps from its own `next_values`.

`gamma` and `lam` are scalars or have one entry per step, and may be traced. Results carry no
gradient unless ``stop_target_gradients=False``.
"""

from ._off_policy import off_policy_returns, retrace, vtrace
from ._on_policy import discounted_returns, gae, lambda_returns, n_step_returns
from ._steps import valid_steps

__all__ = [
    "discounted_returns",
    "gae",
    "lambda_returns",
    "n_step_returns",
    "off_policy_returns",
    "retrace",
    "valid_steps",
    "vtrace",
]
