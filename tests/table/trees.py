import numpy as np

from rlcore import trees

from .row import Row


def _on_tree(name, make, oracle=None, **traits):
    return Row(f"trees.{name}", make, oracle, batch_axis=None, follows=(0,), **traits)


def _joining(name, oracle):
    return _on_tree(
        name,
        lambda d: {"trees": d.normal(2), "trees_": d.normal(2)},
        lambda trees, trees_: oracle([trees, trees_], axis=-1),
        call=lambda **given: getattr(trees, name)([(x,) for x in given.values()], axis=-1),
        variables=("trees", "trees_"),
    )


ROWS = [
    _joining("stack", np.stack),
    _joining("concatenate", np.concatenate),
    _on_tree(
        "take",
        lambda d: {"tree": d.normal(4, 2), "index": d.integers(4)[:2]},
        lambda tree, index: tree[:, index],
        options={"axis": 1},
        variables=("tree",),
        shared=("index",),
        bad={"index": 4},
    ),
    _on_tree(
        "minibatches",
        lambda d: {"tree": d.normal(5, 2), "rng": d.key()},
        options={"size": 2, "axes": 2},
        shared=("rng",),
    ),
]
