"""Transducer losses and alignment, which `rlcore.losses` offers.

The words used throughout:

- A batch has `N` samples, at most `T` frames, `U` label positions (one more than the most labels)
  and `V` classes.
- A sample's lattice has a cell for each frame `t` and label position `u`. Two arcs leave a cell:
  the blank arc, and the label arc, which emits label `u`. An arc's score is a log-probability, or
  any other log weight.
- A sample's cost is minus the log of the summed weight of all paths through its lattice. The loss
  is the costs after averaging and reduction.
- An arc's flow is the share of that weight whose paths take the arc. It is minus the gradient of
  the cost with respect to the arc's score.
- `skew` is the topology as the lattice primitive takes it: 1 for RNN-T and 0 for RNA.
- `samples` is an `(N, 4)` table that locates each sample's cells; see `layout.Layout`.
"""
