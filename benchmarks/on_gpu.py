"""Timing work on a GPU. Each time includes the wait for its end."""

import cupy
import torch

import harness

DEVICE = "cuda"


def race(*rivals, repeats=1):
    """Return each function's median time per call, where the GPU is awaited after `repeats`."""

    def awaited(function):
        def call():
            for _ in range(repeats):
                function()
            torch.cuda.synchronize()

        return call

    times = harness.race(*map(awaited, rivals), seconds=0.1 * len(rivals), rounds=11, pause=0)
    return [seconds / repeats for seconds in times]


def captured(function):
    """Return a function that replays `function` as a CUDA graph."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return lambda function=function: graph.replay()  # the graph needs the function's arrays


def free_memory():
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
