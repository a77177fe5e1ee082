"""What the stand-in for CuPy imitates. A GPU runs this on CuPy, and a rehearsal on the stand-in."""

import concurrent.futures

import cupy
import numpy as np
import pytest

pytestmark = [pytest.mark.only("cupy", kernels=True), pytest.mark.every_case]


def test_an_array_goes_to_numpy_only_when_asked(lib):
    x = lib([1.0, 2.0])
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(x)
    assert x.get().tolist() == cupy.asnumpy(x).tolist() == [1, 2]


def test_numpy_scalars_are_operands_but_numpy_arrays_are_not(lib):
    x = lib([1.0, 2.0])
    assert (x * np.float32(2)).tolist() == [2, 4]
    for compute in (lambda y: x + y, lambda y: cupy.where(x > 1, x, y), cupy.exp):
        with pytest.raises(TypeError, match="Unsupported type"):
            compute(np.ones(2))


def test_an_entry_is_a_view_and_a_sum_is_an_array(lib):
    x = lib([1.0, 2.0])
    first, total = x[0], cupy.sum(x)
    x[0] = 5
    assert (type(first), type(total)) == (cupy.ndarray, cupy.ndarray)
    assert (float(first), float(total)) == (5, 3)


def test_each_thread_has_its_own_current_stream(lib):
    def current():
        return cupy.cuda.get_current_stream().ptr

    outer = current()
    with cupy.cuda.Stream() as inner, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert current() == inner.ptr != outer
        assert pool.submit(current).result() == 0
    assert current() == outer


def test_captured_work_runs_only_when_its_graph_does(lib):
    x, stream = lib([1.0]), cupy.cuda.get_current_stream()
    x += 1
    stream.begin_capture()
    x += 1
    assert stream.is_capturing()
    graph = stream.end_capture()
    assert x.tolist() == [2]
    graph.launch(stream)
    assert x.tolist() == [3]
