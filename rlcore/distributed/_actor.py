"""The Ray actor of one shard: a ring in NumPy, and the messages that it answers."""

import dataclasses
import functools
import itertools
import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import HOST, Array, trees
from rlcore_kernels.shared import HIGHEST, ROOT

from .._primitives.tree import first_leaf
from .._replay import BetaSchedule, DrawStream, LocalReplay, Placement, files, ring
from . import _records
from ._cluster import Notes
from ._links import UnfinishedEpisodes, along_links, linked_schema, with_links, without_links
from ._rate import Balance, RateLimit

Reply = list[Any]  # a status and a result; Ray packs lists, but pickles tuples


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """The settings that all handles and shards share. `options` are those of the whole buffer."""

    options: ring.Options
    shards: int
    directory: str | None
    notes: Notes
    limit: RateLimit

    @functools.cached_property
    def shard_options(self) -> ring.Options:
        """A shard stores the steps of all environments in one ring, as if there were only one.

        Handles have dealt with autoreset. "same_step" stays, as it changes how stacks are checked.
        """
        options, same_step = self.options, self.options.autoreset == "same_step"
        return dataclasses.replace(
            options,
            capacity=options.capacity // self.shards,
            num_envs=1,
            autoreset="same_step" if same_step else "disabled",
        )


class Status(NamedTuple):
    """A shard's size and priorities, which come with each of its replies."""

    run: int  # a random id of this start of its process; `run % shards` is the shard's index
    origin: str  # what it held at that start, as text for a warning
    size: int = 0
    is_full: bool = False  # with shared frames, this comes before `size` reaches the capacity
    total: float = 0.0  # of its priorities, which are 1 in a uniform buffer
    least: float = 0.0  # its smallest priority, if weights are normalised over the buffer
    highest: float = 1.0  # the largest priority that it has seen


class Shard:
    """One shard. It checks no input, since the handles have done so."""

    def __init__(self, blueprint: Blueprint, index: int, seed: int) -> None:
        self._blueprint, self._options = blueprint, blueprint.shard_options
        self._run = (
            random.SystemRandom().randrange((1 << 31) // blueprint.shards) * blueprint.shards
            + index
        )
        self._unfinished = UnfinishedEpisodes(self._options)
        self._origin = "it was never saved, so it is empty"
        self._fields: Any = None
        self._balance = Balance(blueprint.limit)
        self._replay = self._new_replay()
        # Handles apply beta. A shard has one so that its file is an ordinary saved buffer.
        schedule = BetaSchedule(0.4, 1.0, None) if self._options.priority else None
        self._stream = DrawStream.from_seed(seed, schedule)
        if paths := blueprint.notes.get("files"):  # so this is a restart
            try:
                self.load(paths[index])
                self._origin = f"it has reloaded {paths[index]}"
            except (OSError, ValueError) as error:
                self._origin = f"it is empty, as it cannot reload its save ({error})"

    def _new_replay(self) -> LocalReplay:
        directory = None if self._blueprint.directory is None else Path(self._blueprint.directory)
        return LocalReplay(self._options, Placement("numpy", None), directory)

    @property
    def _state(self) -> Any:
        return self._replay.state

    def _known_fields(self) -> Any:
        self._fields = self._fields or self._blueprint.notes.get("fields")
        return self._fields

    def _status(self) -> Status:
        size, state = self._replay.size(), self._state
        is_full = self._replay.has_overwritten()
        if state is None or not self._options.priority:
            return Status(self._run, self._origin, size, is_full, size)
        least = 0.0 if state.least is None else float(state.least[ROOT])
        total, highest = float(state.tree[ROOT]), float(state.tree[HIGHEST])
        return Status(self._run, self._origin, size, is_full, total, least, highest)

    def reply(self, result: Any = None) -> Reply:
        """Attach the status to `result`. As a message by itself, this is a ping."""
        return [list(self._status()), result]

    def _share_highest(self, highest: float) -> None:
        """Learn the largest priority that other shards have seen, for steps without a TD error."""
        if self._options.priority and self._state is not None:
            self._state.tree[HIGHEST] = max(self._state.tree[HIGHEST], highest)

    def write(self, packed: Array, highest: float) -> Reply:
        """Store packed `Sent` steps. `highest` is the largest priority that the sender knows."""
        sent = _records.sent_layout(self._known_fields()).unpack(packed)
        steps = with_links(trees.map(lambda x: x[:, None], sent.step))
        if self._state is None:  # allocate first, so that the first steps get `highest` too
            self._replay.start(linked_schema(self._options, self._known_fields()))
        self._share_highest(highest)
        # Steps with TD errors and steps without are stored apart, in their order.
        lacks_td_error = np.isnan(sent.td_error)
        edges = [
            0,
            *np.flatnonzero(lacks_td_error[1:] != lacks_td_error[:-1]) + 1,
            len(lacks_td_error),
        ]
        for start, stop in itertools.pairwise(edges):
            td_errors = None if lacks_td_error[start] else sent.td_error[start:stop, None]
            self._replay.store(
                trees.map(lambda x, span=slice(start, stop): x[span], steps), td_errors
            )
        self._unfinished.link(self._state, sent)
        return self.reply()

    def truncate(self, serials: list[int]) -> Reply:
        if self._state is not None:
            self._unfinished.truncate(self._state, serials)
        return self.reply()

    def _update(self, packed: bytes, highest: float) -> None:
        self._share_highest(highest)
        if packed:
            update = _records.UPDATES.unpack(packed)
            current = update.run == self._run
            self._replay.update_priorities(update.id[current], update.td_error[current])

    def update(self, packed: bytes, highest: float) -> Reply:
        self._update(packed, highest)
        return self.reply()

    def draw(self, sizes: list[Any], gamma: float | None, updates: bytes, highest: float) -> Reply:
        """Apply the priority `updates` that came along, and draw ``Request(*sizes)``."""
        self._update(updates, highest)
        if not self._status().total > 0:
            return self.reply(b"")
        request, key = ring.Request(*sizes), self._stream.key_of_draw(self._stream.draws)
        batch = without_links(self._replay.sample(key, 0.0, request, gamma, neighbours=along_links))
        self._stream.draws += 1
        if self._options.priority:
            slots = self._options.slots
            batch = batch._replace(weights=self._state.tree[first_leaf(slots) + batch.ids % slots])
        layout = _records.drawn_layout(self._known_fields(), request)
        return self.reply(layout.pack(_records.transposed(batch), request.batch_size))

    def balance(self, method: str, amount: Any) -> Reply:
        """Call a method of the rate limit's `Balance`."""
        return self.reply(getattr(self._balance, method)(amount))

    def _local_ids(self, ids: Array) -> Array:
        """Return the ids within this shard, with -1 for any from an earlier run."""
        return np.where(ids[:, 1] == self._run, ids[:, 0], np.int32(-1))

    def ids(self) -> Reply:
        return self.reply(self._replay.stored_ids().tobytes())

    def get(self, ids: Array, n_step: int | None, gamma: float | None) -> Reply:
        """Reply with the rows of a `Batch`, whose weights are NaN where a step is not stored."""
        if self._state is None:
            return self.reply()
        static: dict[str, Any] = {
            "options": self._options,
            "n_step": n_step,
            "neighbours": along_links,
        }
        batch = without_links(ring.get(HOST, self._state, self._local_ids(ids), gamma, **static))
        layout = _records.drawn_layout(self._known_fields(), ring.Request(len(ids)))
        return self.reply(layout.pack(batch, len(ids)))

    def priorities(self, ids: Array) -> Reply:
        """Reply with priorities, which are 1 in a uniform buffer and NaN for steps not stored."""
        if self._state is None:
            return self.reply()
        values = ring.priorities(HOST, self._state, self._local_ids(ids), options=self._options)
        return self.reply(values.tobytes())

    def rewrite(self, ids: Array, values: dict[str, Any], valid: Array) -> Reply:
        """Write `values` to the steps of `ids`, or with `valid` to the windows that start there."""
        options, state, ids = self._options, self._state, self._local_ids(ids)
        if state is not None:
            if valid is not None:
                window = along_links(HOST, options, state, ids, 0, len(valid))
                _, inside = ring.within_episode(HOST, state, window, 0)
                ids = np.where(inside & valid & (ids >= 0), window, np.int32(-1))
            values = {**values, "extras": {"given": values["extras"]}}
            ring.write(HOST, state, ids, values, plan=ring.plan_rewrite, options=options)
        return self.reply()

    def clear(self, balance: float) -> Reply:
        self._replay.clear()
        self._balance.value = balance
        return self.reply()

    def save(self, path: str) -> Reply:
        with files.replacing(Path(path)) as file:
            self._replay.save(file, self._stream.to_dict())
        return self.reply()

    def load(self, path: str) -> Reply:
        """Replace the steps, and reply with their fields."""
        replay, foreign = self._new_replay(), f"{Path(path).name} is not a shard of this buffer"
        with open(path, "rb") as file:
            saved = files.SavedBuffer(file, path)
            if saved.options != self._options:
                raise ValueError(foreign)
            with files.reading(path):
                stream = DrawStream.from_dict(saved.settings, bool(saved.options.priority))
            replay.load(saved)
        fields = replay.schema and replay.schema.fields
        if fields and "links" not in fields.extras:
            raise ValueError(foreign)
        self._replay, self._stream = replay, stream
        return self.reply(fields and without_links(fields))
