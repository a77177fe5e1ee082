"""Transducer losses and alignment, which `rlcore.losses` offers.

The words used throughout:

- A batch has `N` samples, at most `T` frames, `U` label positions (one more than the most labels)
  and `V` classes.
- A sample's lattice has a cell for each frame `t` and label position `u`. Blank arcs leave a cell,
  and label arcs, which emit label `u`. The topology lists their durations; RNN-T has one of each.
- A cell's scores are the log-probabilities, or any other log weights, of its label, of its blanks
  and of TDT's durations. An arc's score is a sum of these.
- A sample's cost is minus the log of the summed weight of all paths through its lattice. The loss
  is the costs after averaging and reduction.
- An arc's flow is the share of that weight whose paths take the arc. It is minus the gradient of
  the cost with respect to the arc's score.
- A sweep is the forward-backward algorithm, which gives the costs and the flows.
- A row is one cell of the batch, once the axes of samples, frames and positions are flattened.
- `samples` is an `(N, 4)` table that locates each sample's cells; see `layout.Layout`.
"""
