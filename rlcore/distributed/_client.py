"""A handle's view of the shards: which of them answer, and what it has sent that is unconfirmed."""

import collections
import time
import warnings
from typing import Any, NamedTuple

from ._actor import Blueprint, Status
from ._cluster import ray

_UNCONFIRMED = 4  # messages from one handle to one shard; one more makes the handle wait
_PROBE_SECONDS = 0.05
ATTEMPTS = 3  # to get an answer, from shards that keep failing and restarting


class ShardWarning(RuntimeWarning):
    """The warning that a shard stopped answering or was restarted, or that steps may be lost.

    The buffer goes on with the shards that are up. A restarted shard holds only its part of the
    last save. The warning may come from a background thread, where making it an error would not
    stop the program. For that, call `flush`, which raises if any of the handle's steps were lost.

    Examples
    --------
    To show every such warning, even one that repeats an earlier one:

    >>> import warnings
    >>> warnings.simplefilter("always", rlcore.distributed.ShardWarning)
    """


class Call(NamedTuple):
    """A message whose reply has not been read."""

    shard: int
    reference: Any
    sent: float  # when, by `time.monotonic`
    steps: int  # how many are lost if no reply comes


class Answer(NamedTuple):
    """A shard's reply, unpacked."""

    status: Status
    result: Any


class Client:
    """Sends messages to the shards, and tracks which are up. Errors and warnings wait for `report`.

    `runs` has the `Status.run` of every shard process that this handle has heard from, so a new one
    reveals a restart. `highest` is the largest priority that any shard has reported.
    """

    def __init__(
        self, blueprint: Blueprint, actors: list[Any], timeout: float, runs: set[int]
    ) -> None:
        self.blueprint, self.actors, self.timeout, self.runs = blueprint, actors, timeout, runs
        self.statuses = [Status(-1, "")] * len(actors)  # the latest heard
        self.highest, self.lost_steps, self.closed = 1.0, 0, False
        self._posted: list[collections.deque[Call]] = [collections.deque() for _ in actors]
        # A ping to each shard that is down, or None if Ray will not restart that shard.
        self._probes: dict[int, Call | None] = {}
        self._warnings: list[str] = []
        self._losses: collections.Counter[str] = collections.Counter()  # steps, by reason
        self._error: BaseException | None = None
        self._warned_of_error = False

    def arguments(self) -> tuple[Any, ...]:
        """Return the arguments for another client of the same shards."""
        return self.blueprint, self.actors, self.timeout, set(self.runs)

    def check_open(self) -> None:
        # A call on an actor would start a new cluster, in which it would never be answered.
        if self.closed or not ray().is_initialized():
            reason = "has been closed" if self.closed else "is gone, as Ray has been shut down"
            raise ConnectionError(f"the buffer {reason}")

    def all_is_well(self) -> bool:
        """Say whether every shard answers, and there is nothing to `report`."""
        return not (self._probes or self._error or self._warnings or self._losses)

    def call(self, shard: int, method: str, *arguments: Any, steps: int = 0) -> Call:
        self.check_open()
        try:
            reference = getattr(self.actors[shard], method).remote(*arguments)
        except Exception as error:  # Ray has no class for a handle from an earlier cluster
            raise ConnectionError(f"shard {shard} cannot be sent to: {error}") from error
        return Call(shard, reference, time.monotonic(), steps)

    def _record(self, shard: int, reply: list[Any]) -> Answer:
        status = self.statuses[shard] = Status(*reply[0])
        self.highest = max(self.highest, status.highest)
        if status.run not in self.runs:
            if any(run % len(self.actors) == shard for run in self.runs):
                self._warnings.append(
                    f"shard {shard} died and Ray restarted it (as run {status.run}). Its steps "
                    f"since the last save are gone: {status.origin}"
                )
            self.runs.add(status.run)
        return Answer(status, reply[1])

    def answer(self, call: Call) -> Answer | None:
        """Wait for a reply. Return None if the shard is down, and raise what it raised."""
        shard, errors = call.shard, ray().exceptions
        timeout = 0 if shard in self._probes else self.timeout
        self.check_open()
        try:
            return self._record(shard, ray().get(call.reference, timeout=timeout))
        except errors.RayTaskError as error:
            self.lost_steps += call.steps
            raise error.cause from None
        except errors.RayError as error:
            self._give_up(call, type(error).__name__)
            return None

    def _give_up(self, call: Call, reason: str) -> None:
        """Count `call` as lost and its shard as down, and ping that shard until it answers."""
        if call.shard not in self._probes:
            self._probes[call.shard] = self.call(call.shard, "reply")
            self._warnings.append(
                f"shard {call.shard} does not answer ({reason}), so the others go on without it. "
                "If it died, Ray restarts it, and its steps since the last save are gone"
            )
        if call.steps:
            self.lose(call.steps, f"shard {call.shard} did not confirm them")

    def lose(self, steps: int, reason: str) -> None:
        self.lost_steps += steps
        self._losses[reason] += steps

    def _ready(self, call: Call) -> bool:
        self.check_open()
        return bool(ray().wait([call.reference], timeout=0)[0])

    def _probe(self, shard: int) -> None:
        """See whether a shard that is down has answered its ping. Repeat a ping that failed."""
        call, errors = self._probes[shard], ray().exceptions
        if call is None or time.monotonic() - call.sent < _PROBE_SECONDS or not self._ready(call):
            return
        try:
            self._record(shard, ray().get(call.reference))
            del self._probes[shard]
        except errors.RayError as error:
            is_permanent = isinstance(error, errors.ActorDiedError) and not error.preempted
            self._probes[shard] = None if is_permanent else self.call(shard, "reply")

    def live(self, least: int = 1) -> list[int]:
        """Return the shards that are up. Wait up to `timeout` for there to be `least` of them."""
        deadline = time.monotonic() + self.timeout
        while True:
            for shard in list(self._probes):
                self._probe(shard)
            live = [shard for shard in range(len(self.actors)) if shard not in self._probes]
            may_answer = len(live) + sum(call is not None for call in self._probes.values())
            if len(live) >= least or may_answer < least or time.monotonic() > deadline:
                return live
            time.sleep(_PROBE_SECONDS)

    def require(self, least: int = 1) -> list[int]:
        """Like `live`, but raise if there are fewer than `least`."""
        if len(live := self.live(least)) < least:
            raise self.failure()
        return live

    def failure(self) -> ConnectionError:
        """Give the queued warnings, and return the error for shards that stay down."""
        self.emit_warnings()
        return ConnectionError(
            f"shards {sorted(self._probes)} do not answer within timeout={self.timeout:g}. Ray "
            "restarts a shard while the process that made the buffer runs and has not closed it"
        )

    def ask(self, method: str, *arguments: Any) -> list[Answer]:
        """Call all shards that are up, and return their answers. Raise if none answers."""
        for _ in range(ATTEMPTS):
            calls = [self.call(shard, method, *arguments) for shard in self.require()]
            if answers := [x for x in map(self.answer, calls) if x is not None]:
                return answers
        raise self.failure()

    def ask_each(self, method: str, arguments: list[Any]) -> list[Answer]:
        """Give every shard an argument of its own. All must answer."""
        self.ask("reply")
        shards = self.require(len(self.actors))
        calls = [self.call(shard, method, arguments[shard]) for shard in shards]
        # Waiting for all first means that none is still at work when another's error is raised.
        ray().wait([call.reference for call in calls], num_returns=len(calls), timeout=self.timeout)
        answers = [x for x in map(self.answer, calls) if x is not None]
        if len(answers) < len(calls):
            raise self.failure()
        self.emit_warnings()
        return answers

    def post(self, shard: int, method: str, *arguments: Any, steps: int = 0) -> None:
        """Send a message whose reply is only a confirmation. A shard that lags makes this wait."""
        posted = self._posted[shard]
        while len(posted) >= _UNCONFIRMED:
            self._confirm(posted)
        if shard not in self._probes:
            posted.append(self.call(shard, method, *arguments, steps=steps))
        elif steps:
            self.lose(steps, f"shard {shard} is down")

    def _confirm(self, posted: collections.deque[Call]) -> None:
        """Wait for the oldest call. One whose wait is interrupted stays unconfirmed."""
        self.check_open()
        try:
            self.answer(posted[0])
        except Exception as error:
            self._error = self._error or error
        posted.popleft()

    def read_confirmations(self, *, wait: bool) -> bool:
        """Read the replies to posted messages, or `wait` for them. Say whether all have come."""
        for posted in self._posted:
            while posted:
                if wait or self._ready(posted[0]):
                    self._confirm(posted)
                elif time.monotonic() - posted[0].sent > self.timeout:
                    self._give_up(posted.popleft(), "GetTimeoutError")
                else:
                    break
        return not any(self._posted)

    def abandon(self, unsent: int) -> None:
        """Count `unsent` and unconfirmed steps as lost, now that the shards are gone."""
        if unsent:
            self.lose(unsent, "the buffer ended before they were sent; call flush first")
        if steps := sum(call.steps for posted in self._posted for call in posted):
            self.lose(steps, "the buffer ended before they were confirmed; call flush first")
        for posted in self._posted:
            posted.clear()

    def emit_warnings(self) -> None:
        """Give all queued warnings. Warn of a queued error too, as no later call may raise it."""
        if self._error is not None and not self._warned_of_error:
            self._warnings.append(f"a shard failed to store a write: {self._error!r}")
            self._warned_of_error = True
        while self._losses:
            reason, steps = self._losses.popitem()
            self._warnings.append(f"{steps} steps may be lost ({self.lost_steps} in all): {reason}")
        while self._warnings:
            warnings.warn(self._warnings.pop(0), ShardWarning, stacklevel=1)

    def report(self) -> None:
        """Raise the error that an earlier write met in a shard, or else give any warnings."""
        error, self._error, self._warned_of_error = self._error, None, False
        if error is not None:
            error.add_note("A shard raised this for an earlier write, whose steps are lost.")
            raise error
        self.emit_warnings()
