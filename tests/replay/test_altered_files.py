"""Files that were changed on purpose, and so have the right checksums."""

import io
import json
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rlcore import replay

SAVED = Path(__file__).parents[1] / "data" / "replay-1.zip"
VALUES = (
    None,
    -1,
    0,
    1,
    3,
    1 << 28,
    1 << 40,
    0.5,
    float("nan"),
    "int8",
    "x",
    [],
    [1 << 20],
    {},
    True,
)
GONE = object()


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def written(path, parts, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return path


def changes(node):
    """Yield `node` with each of its parts replaced or removed in turn."""
    yield from VALUES
    if isinstance(node, dict):
        for key, child in node.items():
            for new in (GONE, *changes(child)):
                yield {k: x for k, x in (node | {key: new}).items() if x is not GONE}
    elif isinstance(node, list):
        for i, child in enumerate(node):
            for new in (GONE, *changes(child)):
                yield [x for x in (*node[:i], new, *node[i + 1 :]) if x is not GONE]


def altered(parts):
    for manifest in changes(json.loads(parts["manifest.json"])):
        yield parts | {"manifest.json": json.dumps(manifest)}
    for name in {"ids.npy", "priorities.npy"} & set(parts):
        original = np.load(io.BytesIO(parts[name]))
        values = (-7, -1, 0, 1 << 30) if "ids" in name else (-1, 1, 3e38, np.nan, np.inf)
        for i, value in ((i, value) for i in range(len(original)) for value in values):
            array, file = original.copy(), io.BytesIO()
            array[i] = value
            np.save(file, array)
            yield parts | {name: file.getvalue()}


def check_works(buffer):
    assert 0 <= len(buffer) <= buffer.capacity
    if len(buffer):
        batch = buffer.sample(64)
        assert ((batch.weights > 0) & (batch.weights <= 1)).all()
        assert (batch.ids >= 0).all()
        assert len(set(batch.ids.tolist())) <= len(buffer)
        assert batch.reward.shape == batch.terminated.shape == (64,)
        assert buffer.sample_sequences(8, 2).valid[0].all()
        buffer.end_episode()


@pytest.fixture
def _memory_cap():
    replay.load(SAVED).sample(1)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.usefixtures("_memory_cap")
@pytest.mark.parametrize("kind", ["prioritized", "uniform"])
def test_an_altered_file_is_refused_or_gives_a_buffer_that_works(tmp_path, kind):
    uniform, path, refusals = replay.ReplayBuffer(6, rng=0), tmp_path / "altered", []
    uniform.add_episode(np.arange(5.0), np.arange(4), 1.0, terminated=False)
    uniform.save(path)
    for parts in altered(members(path if kind == "uniform" else SAVED)):
        try:
            buffer = replay.load(written(path, parts))
        except ValueError as error:
            refusals.append(str(error))
        else:
            check_works(buffer)
    assert len(refusals) > 500
    assert [x for x in refusals if str(path) not in x and "cannot be allocated" not in x] == []


@pytest.mark.usefixtures("_memory_cap")
def test_a_small_file_cannot_unpack_to_a_huge_manifest(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "bomb", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("manifest.json", "w") as member,
    ):
        for _ in range(64):
            member.write(b" " * (1 << 20))
    with pytest.raises(ValueError, match="compressed"):
        replay.load(tmp_path / "bomb")


def test_environments_that_step_together_cannot_have_different_cursors(tmp_path):
    buffer, x = replay.ReplayBuffer(4, num_envs=2, autoreset="disabled"), np.zeros((3, 2))
    buffer.extend(x, x, x, x, False)
    buffer.save(tmp_path / "whole.zip")
    parts = members(tmp_path / "whole.zip")
    manifest = json.loads(parts["manifest.json"])
    manifest["state"]["cursor"][1] += 1
    path = written(tmp_path / "altered.zip", parts | {"manifest.json": json.dumps(manifest)})
    with pytest.raises(ValueError, match="cursor"):
        replay.load(path)
