"""One row for each public function of arrays. The tests in `rules/` run over them all."""

from . import (
    distributions,
    evolution,
    language_models,
    losses,
    policy_losses,
    pruning,
    random,
    replay,
    returns,
    topologies,
    transducers,
    trees,
)

ROWS = [
    row
    for part in (
        random,
        distributions,
        returns,
        losses,
        policy_losses,
        language_models,
        transducers,
        pruning,
        topologies,
        evolution,
        trees,
        replay,
    )
    for row in part.ROWS
]
