"""One writer's steps, gathered into blocks and sent to the shards.

An episode stays on the shard where it began, so that windows never span two. It moves on only if
that shard is down, or if it has filled the whole shard and would overwrite itself.
"""

import random

import numpy as np

from rlcore_backends import HOST, Array, trees

from .._replay import ring
from ._client import Client
from ._records import sent_layout

_BLOCK_BYTES, _MOST_BYTES = 1 << 22, 1 << 24
_LEAST_ROWS = 64  # with shared frames, each block stores each environment's first stack whole
_BLOCKS_IN_A_SHARD = 8  # at least, so that shards fill evenly


class Outbox:
    """A block of checked steps, and where each environment's episode has gone so far."""

    def __init__(self, client: Client, fields: ring.Step) -> None:
        self._client, self._options = client, client.blueprint.options
        envs, self._shard_slots = self._options.envs, client.blueprint.shard_options.slots
        layout = sent_layout(fields)
        size = layout.dtype.itemsize * envs
        rows = min(max(_LEAST_ROWS, _BLOCK_BYTES // size), _MOST_BYTES // size)
        rows = max(1, min(rows, self._shard_slots // _BLOCKS_IN_A_SHARD // envs))
        self.block_rows, self._block = rows, np.zeros((rows, envs), layout.dtype)
        self._columns = layout.columns(self._block)
        self._is_transition = np.zeros((rows, envs), bool)
        self._count = 0  # the block's rows in use
        self._serial = 1 + random.SystemRandom().randrange(1 << 62)  # of its first step
        # For each environment's unfinished episode: the serial of the last step sent (0 if there is
        # no such episode), the shard that it is on, and its length in that shard.
        self._last, self._home, self._length = np.zeros((3, envs), np.int64)
        self._load = np.zeros(client.blueprint.shards)  # steps sent to each
        self.tail = ring.Tail(None, np.zeros(envs, bool), np.zeros(envs, bool))
        self.no_shard_answers = False  # if so, the last block was lost, and the next does not wait

    def extend(self, steps: ring.Step, td_errors: Array) -> int:
        """Take steps with the axes time and environment, and send each block that they fill.

        Return how many of them are reset steps, which are left out.
        """
        count, done = len(steps.reward), steps.terminated | steps.truncated
        is_transition = ring.is_transition(HOST, self._options, self.tail.resetting, done)
        last_obs = trees.map(lambda x: x[-1].copy(), steps.next_obs)
        self.tail = ring.Tail(last_obs, is_transition[-1] & ~done[-1], done[-1])
        start = 0
        while start < count:
            size = min(count - start, self.block_rows - self._count)
            source, target = slice(start, start + size), slice(self._count, self._count + size)
            trees.map(
                lambda x, y, a=target, b=source: np.copyto(x[a], y[b]), self._columns.step, steps
            )
            self._columns.td_error[target] = np.nan if td_errors is None else td_errors[source]
            self._is_transition[target] = is_transition[source]
            self._count, start = target.stop, source.stop
            if self._count == self.block_rows:
                self._send_block()
        return is_transition.size - int(np.count_nonzero(is_transition))

    def _choose_order(self) -> None:
        """Break ties in `_load`, so that the first writers start on different shards.

        Once each shard has had one, a writer starts on a random shard.
        """
        count, notes = len(self._load), self._client.blueprint.notes
        claims = (i for i in range(count) if notes.put(f"writer {i}", True, overwrite=False))
        first = next(claims, random.SystemRandom().randrange(count))
        self._load += np.roll(np.arange(1, count + 1), first) / (count + 1)

    def _send_block(self) -> None:
        """Number the block's steps, choose a shard for each, and send each shard its part."""
        live = self._client.live(0 if self.no_shard_answers else 1)
        count, envs, self.no_shard_answers = self._count, self._options.envs, not live
        if not self._load.any():
            self._choose_order()
        sent, is_transition = (
            trees.map(lambda x: x[:count], self._columns),
            self._is_transition[:count],
        )
        continues = is_transition & ~(sent.step.terminated | sent.step.truncated)
        sent.serial[...] = self._serial + np.arange(count * envs).reshape(count, envs)
        sent.previous[0], sent.previous[1:] = self._last, (sent.serial * continues)[:-1]

        # New episodes go to the shards that have been sent least. A shard that was down for long
        # counts as at most one full ring behind, or it would get all steps for as long again.
        self._load = np.maximum(self._load, self._load.max() - self._shard_slots)
        emptiest = sorted(live or range(len(self._load)), key=self._load.__getitem__)
        stays = (self._last != 0) & np.isin(self._home, live)
        stays &= (self._length + count <= self._shard_slots) | (len(live) == 1)
        unbroken = np.logical_and.accumulate(np.concatenate([stays[None], continues]))
        homes = np.where(unbroken[:-1], self._home, np.resize(emptiest, envs))
        in_this_block = np.logical_and.accumulate(continues[::-1]).sum(axis=0)
        self._length = in_this_block + self._length * unbroken[-1]
        self._last, self._home = sent.serial[-1] * continues[-1], homes[-1]
        self._count, self._serial = 0, self._serial + count * envs

        # Each environment's steps go together, since only neighbours in the ring share frames.
        rows = self._block.view(np.uint8).reshape(self._block.size, -1)
        for shard in emptiest:
            env, time = np.nonzero((is_transition & (homes == shard)).T)
            if steps := len(time):
                self._load[shard] += steps
                arguments = rows.take(time * envs + env, 0), self._client.highest
                self._client.post(shard, "write", *arguments, steps=steps)

    def truncate(self, envs: Array) -> None:
        """Truncate the running episodes of the environments whose flags hold."""
        if self._count:
            step, row = self._columns.step, self._count - 1
            step.truncated[row] |= envs & self._is_transition[row] & ~step.terminated[row]
        elif (ended := envs & (self._last != 0)).any():
            for shard in np.unique(self._home[ended]).tolist():
                serials = self._last[ended & (self._home == shard)].tolist()
                self._client.post(shard, "truncate", serials)
            self._last[ended] = 0
        obs, running, resetting = self.tail
        self.tail = ring.Tail(obs, running & ~envs, resetting & ~envs)

    def send(self) -> None:
        if self._count:
            self._send_block()

    def clear(self) -> int:
        """Drop the steps that wait here, and return their number."""
        count, self._count = self._count, 0
        return count * self._options.envs
