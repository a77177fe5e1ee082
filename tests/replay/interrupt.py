"""Stopping a call at a chosen line, as a signal does. Ray's tests import this too."""

import collections
import contextvars
import sys
from pathlib import Path

import rlcore

_SOURCE = str(Path(rlcore.__file__).parent)
_CHANGES_STATE = {
    "_threads",
    "direct",
    "episode_writer",
    "local",
    "local_writes",
    "log",
    "tree",
    "write",
}


def _traced(call, at_line):
    """Run `call`, with ``at_line(place)`` before each line that this thread runs in `rlcore`."""

    def in_frame(frame, event, _):
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return in_frame

    def run():
        earlier = sys.gettrace()
        sys.settrace(lambda frame, *_: in_frame if _SOURCE in frame.f_code.co_filename else None)
        try:
            call()
        finally:
            sys.settrace(earlier)

    contextvars.copy_context().run(run)  # an interrupted `with` may leave NumPy's errstate set


def moments(call):
    """Run `call`, and return the moments at which to stop it: a line, and how often it has run.

    Every line counts on its first run, and a line of `_CHANGES_STATE` on every run.
    """
    runs, found = collections.Counter(), []

    def note(place):
        if not runs[place] or Path(place[0]).stem in _CHANGES_STATE:
            found.append((place, runs[place]))
        runs[place] += 1

    _traced(call, note)
    return found


def interrupted(call, moment, handler):
    """Run `call` with `handler` at `moment`, and say whether that came."""
    runs, came = collections.Counter(), []

    def stop(place):
        if (place, runs[place]) == moment:
            came.append(True)
            handler()
        runs[place] += 1

    try:
        _traced(call, stop)
    except KeyboardInterrupt:
        if not came:
            raise
    return bool(came)


def ctrl_c():
    raise KeyboardInterrupt
