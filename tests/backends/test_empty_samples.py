"""Kernels on arrays that have rows but no entries."""

import numpy as np

import rlcore
from support import host


def test_samples_without_features_are_counted(lib):
    moments = rlcore.normalizers.RunningMoments.init(lib(np.ones((2, 0))))
    samples = lib(np.ones((4, 2, 0)))
    assert host(moments.update(samples).count) == 4
    assert host(moments.update(samples, valid=lib([True, False, True, True])).count) == 3
