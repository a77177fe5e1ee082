"""A buffer among real signals, threads and forks."""

import concurrent.futures
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

from rlcore.replay import PrioritizedReplayBuffer, ReplayBuffer, load
from support import run_python

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")


@posix
@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.costly
def test_saves_from_a_signal_handler_all_load_and_hold_each_step_once(backend, tmp_path):
    run_python(
        f"""
        import signal, numpy as np, rlcore
        folder, saves = {str(tmp_path)!r}, []
        buffer = rlcore.replay.ReplayBuffer(10**6, dedup=True, backend={backend!r}, rng=0)

        def save(*_):
            saves.append(f"{{folder}}/{{len(saves)}}.zip")
            buffer.save(saves[-1])
            signal.setitimer(signal.ITIMER_REAL, 0.0007 * (1 + len(saves) % 5))

        def step(t):
            buffer.add(t, t, 0.0, t + 1, False)
            if t % 64 == 63:
                buffer.sample(4)

        for t in range(128):
            step(t)
        signal.signal(signal.SIGALRM, save)
        save()
        while len(saves) < 40:
            step(t := t + 1)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert len(buffer) == t + 1
        for path in saves:
            count = len(rlcore.replay.load(path))
            assert np.load(path)["action_0"][1:].tolist() == list(range(count))
        """
    )


@posix
def test_writes_leave_signal_handlers_alone():
    process = run_python(
        """
        import faulthandler, signal, rlcore
        heard, install = [], signal.signal
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
        faulthandler.register(signal.SIGUSR1, chain=True)
        signal.signal = None  # so that any attempt to swap a handler raises
        buffer = rlcore.replay.ReplayBuffer(8)
        buffer.extend([0], [0], [0.0], [1], False)
        buffer.add(1, 0, 0.0, 2, False)
        buffer.sample(1)
        signal.raise_signal(signal.SIGUSR1)
        assert heard
        """
    )
    assert "most recent call first" in process.stderr


def test_two_saves_to_one_path_both_return(tmp_path):
    buffers, start = [ReplayBuffer(999) for _ in range(2)], threading.Barrier(2)
    for count, buffer in zip((500, 700), buffers, strict=True):
        buffer.add_episode(np.zeros((count + 1, 99)), np.zeros(count), 0.0, terminated=True)

    def save(buffer):
        for _ in range(20):
            start.wait(60)
            buffer.save(tmp_path / "saved")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(save, buffers))
    assert len(load(tmp_path / "saved")) in (500, 700)
    assert [file.name for file in tmp_path.iterdir()] == ["saved"]


@posix
def test_a_child_forked_at_any_line_of_another_threads_write_can_go_on():
    run_python(
        """
        import os, signal, threading, rlcore
        from interrupt import interrupted, moments

        def start():
            buffer = rlcore.replay.PrioritizedReplayBuffer(8, rng=0)
            rng = rlcore.random.Generator(0)
            buffer.extend([0], [0], [0.0], [0], True)
            buffer.add(1, 1, 0.0, 1, True)
            return buffer, rng, lambda: (buffer.extend(*[[2, 3]] * 4, True), rng.key())

        def fork():
            if os.fork() == 0:
                signal.alarm(60)
                rng.key()
                buffer.add(9, 9, 0.0, 9, True)
                steps = sorted(buffer.sample(len(buffer)).obs)
                os._exit(0 if steps in ([0, 1, 9], [0, 1, 2, 3, 9]) else 1)
            statuses.append(os.wait()[1])

        def fork_in_another_thread():
            thread = threading.Thread(target=fork)
            thread.start()
            thread.join()

        buffer, _, write = start()
        write(), buffer.sample(3)  # compile before forking
        files, statuses = ("log.py", "_keys.py", "local_writes.py", "store.py"), []
        chosen = [x for x in moments(start()[2]) if x[0][0].endswith(files) and not x[1]]
        for moment in chosen:
            buffer, rng, write = start()
            interrupted(write, moment, fork_in_another_thread)
        assert len(chosen) > 50 and statuses == [0] * len(chosen), statuses
        """
    )


@posix
def test_a_forked_child_may_read_but_not_write_a_buffer_on_disk(tmp_path):
    process = run_python(
        f"""
        import copy, os, rlcore
        buffer = rlcore.replay.ReplayBuffer(2, directory={str(tmp_path)!r}, rng=0)
        for t in range(2):
            buffer.add(t, 0, 0.0, t, True)
        if os.fork() == 0:
            print(set(buffer.sample(64).obs.tolist()))
            for write in (buffer.add, copy.deepcopy(buffer).add):
                try:
                    write(9, 0, 0.0, 9, True)
                    print("written", flush=True)
                except RuntimeError as error:
                    print(str(error).partition(",")[0])
            len(buffer), buffer.sample(1)
            os._exit(0)
        os.wait()
        print(set(buffer.sample(64).obs.tolist()))
        """
    )
    refusal = "a forked process cannot write to a buffer with a directory"
    assert process.stdout.splitlines() == ["{0, 1}", refusal, "written", "{0, 1}"]


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_buffer_frees_its_storage_without_the_garbage_collector(backend):
    buffer = PrioritizedReplayBuffer(8, n_step=2, backend=backend)
    buffer.add(0, 0, 0.0, 1, False)
    buffer.update_priorities(buffer.sample(1).ids, [1.0])
    buffer.add(1, 0, 0.0, 2, False)  # which is still pending
    storage = weakref.ref(buffer._store.state.steps.obs)
    gc.disable()
    try:
        del buffer
        assert storage() is None
    finally:
        gc.enable()


@posix
def test_a_child_forked_during_a_write_never_touches_its_parents_files(tmp_path):
    run_python(
        f"""
        import os, threading, numpy as np, rlcore
        from interrupt import interrupted, moments
        buffer = rlcore.replay.ReplayBuffer(4, directory={str(tmp_path)!r}, rng=0)
        go_on = os.pipe()

        def write(number=1):
            buffer.extend(*[np.full(4, number)] * 4, True)

        def fork():
            if os.fork() == 0:
                os.read(go_on[0], 1)
                buffer.sample(1)
                os._exit(0)

        def fork_in_another_thread():
            thread = threading.Thread(target=fork)
            thread.start()
            thread.join()

        write(), buffer.sample(1)
        for moment in [x for x in moments(write) if x[0][0].endswith("local.py")]:
            assert interrupted(write, moment, fork_in_another_thread)
            write(2)
            os.write(go_on[1], b"!")
            assert os.wait()[1] == 0
            assert (buffer.sample(64).obs == 2).all(), moment
        """
    )


@posix
def test_a_fork_waits_while_another_thread_loads_the_kernels():
    run_python(
        """
        import os, signal, sys, threading, time, rlcore

        def draw():
            rlcore.random.Generator(0).key()

        threading.Thread(target=draw).start()
        while "numba" not in sys.modules:  # which it joins as its import begins
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(200)
            draw()
            os._exit(0)
        assert os.wait()[1] == 0
        """
    )
