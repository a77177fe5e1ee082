"""The cluster that a buffer starts, and the code in the example, the manual and the docstrings."""

import doctest
import ipaddress
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray

import rlcore
from rlcore.distributed import _private

ROOT = Path(__file__).parents[2]


def test_a_cluster_of_our_own_stays_on_loopback_and_has_no_api_server(new):
    buffer = new(10, shards=1)
    buffer.add(0, 0, 0.0, 0, True)
    buffer.flush()
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    processes, hosts = [psutil.Process(), *psutil.Process().children(recursive=True)], set()
    for process in processes:
        try:
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            hosts |= {
                end.ip for x in process.net_connections() for end in (x.laddr, x.raddr) if end
            }
        except psutil.NoSuchProcess:  # a shard of an earlier test
            continue
    assert hosts
    assert all(ipaddress.ip_address(x.removeprefix("::ffff:")).is_loopback for x in hosts), hosts


@pytest.mark.parametrize("name", _private.NAMES)
def test_ray_still_has_each_private_name(name):
    """If this fails, a new version of Ray has moved the name: mend `distributed/_private.py`."""
    assert _private.find(name) is not None


def test_no_cluster_starts_if_the_switch_for_loopback_has_moved(monkeypatch):
    monkeypatch.delattr(_private.LISTENS_EVERYWHERE.replace(":", "."))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", pytest.fail)
    with pytest.raises(ImportError, match=r"ENABLE_RAY_CLUSTER, which Ray .* does not have"):
        rlcore.distributed.ReplayBuffer(8)


def test_private_names_of_ray_stand_in_one_module():
    pattern = re.compile(r"\bray(\(\))?(\.\w+)*\.(_[a-z]|experimental)")
    sources = (ROOT / "rlcore").rglob("*.py")
    assert [x.name for x in sources if pattern.search(x.read_text("utf-8"))] == ["_private.py"]


def test_code_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, page = {"__name__": "__main__"}, (ROOT / "docs" / "distributed.md").read_text("utf-8")
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(compile(block, "distributed.md", "exec"), names)
    assert (tmp_path / "replay" / "manifest.json").is_file()


@pytest.mark.parametrize("name", rlcore.distributed.__all__)
def test_examples_in_the_docstrings_run(name):
    """The main suite has no Ray, and so leaves these to this one."""
    names = {"rlcore": rlcore, "__name__": "__main__"}
    (test,) = doctest.DocTestFinder(recurse=False).find(
        getattr(rlcore.distributed, name), globs=names
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


def test_apex_learns(tmp_path):
    command = [sys.executable, ROOT / "examples" / "apex.py", "--updates=1024"]
    result = subprocess.run(
        [*command, "--plot", tmp_path / "curve.png"], capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"mean return.*: ([\d.]+)", result.stdout)[1]) > 40  # at random, 22
