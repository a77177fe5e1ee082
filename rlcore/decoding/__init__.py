"""Batched greedy decoding and beam search for transducers of every topology.

Both decoders take the encoder's output and two functions:

``predictor(labels, state) -> predicted, state``
    Takes one label for each row, which is the blank at first. It returns an array with a row for
    each, and its new state: a tree of arrays whose first axis counts the rows, or None.
``joiner(encoded, predicted) -> logits``
    Takes one frame and one output of the predictor for each row, and returns ``(rows, V)``.

Neither may change its arguments, and both must treat each row by itself: row `i` need not belong to
utterance `i`. No result carries gradient.
"""

from ._beam_search import beam_search
from ._greedy import greedy
from ._hypotheses import BeamState, GreedyState, Hypotheses, concatenate

__all__ = ["BeamState", "GreedyState", "Hypotheses", "beam_search", "concatenate", "greedy"]
