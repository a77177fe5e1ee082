"""Calling the user's predictor and joiner, and checking what they return."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees

from .. import _checks
from .._array_ops import cast_to
from .._topologies import Topology, check_blank
from ._arguments import Chunk

Predictor = Callable[[Any, Any], tuple[Any, Any]]
Joiner = Callable[[Any, Any], Any]

_MOST_CLASSES = 1 << 31


class Prediction(NamedTuple):
    """What the predictor returned, with one row for each label that it was given."""

    predicted: Array
    state: Any


class Model:
    """The predictor and the joiner of one call."""

    def __init__(
        self,
        be: Backend,
        predictor: Predictor,
        joiner: Joiner,
        chunk: Chunk,
        topology: Topology,
        blank: Any,
    ) -> None:
        self._be, self._chunk, self._topology = be, chunk, topology
        self._predictor = be.callback(_checks.function("predictor", predictor))
        self._joiner = be.callback(_checks.function("joiner", joiner))
        self._blank = _checks.count("blank", blank, -_MOST_CLASSES)

    def start(self, state: Any) -> Prediction:
        """Return the prediction for each utterance before its first label."""
        if self._blank < 0:
            return self._predict_first(self._checked_blank(state), state)
        try:
            return self._predict_first(self._blank, state)
        except Exception:
            # An embedding fails on a blank that is out of range, before the joiner has shown the
            # number of classes. Check the blank only now, so that good calls cost no trial run.
            if self._blank > 0:
                self._checked_blank(state)
            raise

    def predict(self, labels: Array, before: Prediction) -> Prediction:
        """Return the prediction after one more label, in the shapes and dtypes of `before`."""
        after = self._call_predictor(labels, before.state)

        def conform(old: Array, new: Any) -> Array:
            if not self._be.owns(new) or new.shape != old.shape:
                raise ValueError(
                    "predictor must return the same shapes for each label, got "
                    f"{tuple(old.shape)} and then {self._describe(new)}"
                )
            return cast_to(self._be, new, old.dtype)

        try:
            return trees.map(conform, before, after)
        except trees.MismatchError as error:
            raise ValueError(f"predictor must keep the structure of its state: {error}") from None

    def join(self, encoded: Array, predicted: Array) -> tuple[Array, int]:
        """Return the logits in the dtype of the scores, and the blank's non-negative class."""
        be, rows = self._be, encoded.shape[0]
        logits = self._joiner(encoded, predicted)
        if not be.owns(logits) or logits.ndim != 2 or logits.shape[0] != rows:
            raise ValueError(
                f"joiner must return {be.name} logits of shape ({rows}, V) for {rows} rows, got "
                f"{self._describe(logits)}"
            )
        blank = check_blank(self._blank, logits.shape[1], self._topology)
        return cast_to(be, be.stop_gradient(logits), self._chunk.dtype), blank

    def close(self) -> None:
        """Mark that neither function will be called again."""
        self._predictor.close()
        self._joiner.close()

    def _predict_first(self, label: int, state: Any) -> Prediction:
        """Call the predictor with the same `label` for every utterance."""
        be, batch = self._be, self._chunk.lengths.shape[0]
        return self._call_predictor(be.full((batch,), label, be.index), state)

    def _checked_blank(self, state: Any) -> int:
        """Return the blank's non-negative class, after trying both networks on zeros.

        Only the joiner's output tells how many classes there are.
        """
        batch, encoded = self._chunk.lengths.shape[0], self._chunk.encoded
        silence = self._be.full((batch, encoded.shape[1]), 0, encoded.dtype)
        return self.join(silence, self._predict_first(0, state).predicted)[1]

    def _call_predictor(self, labels: Array, state: Any) -> Prediction:
        be, rows = self._be, labels.shape[0]
        result = self._predictor(labels, state)
        if not isinstance(result, tuple | list) or len(result) != 2 or not be.owns(result[0]):
            raise TypeError(
                f"predictor must return a pair of a {be.name} array and its new state, got "
                f"{result!r:.60}"
            )

        def check_leaf(x: Any) -> Array:
            if not be.owns(x) or x.ndim == 0 or x.shape[0] != rows:
                raise ValueError(
                    f"predictor must return {be.name} arrays with a first axis of {rows} for "
                    f"{rows} labels, in its state too, got {self._describe(x)}"
                )
            return be.stop_gradient(x)

        return trees.map(check_leaf, Prediction(*result))

    def _describe(self, x: Any) -> str:
        return str(tuple(x.shape)) if self._be.owns(x) else f"a {type(x).__name__}"
