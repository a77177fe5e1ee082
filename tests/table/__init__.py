"""One row for each public function of arrays. `test_rules.py` applies the rules to all."""

from . import distributions, evolution, losses, random, returns, transducers

ROWS = [
    row
    for part in (random, distributions, returns, losses, transducers, evolution)
    for row in part.ROWS
]
