"""What a release promises: its names, their signatures, their types and their pickles."""

import pickle
import pkgutil
import re

import numpy as np
import pytest

import public
from rlcore import decoding, distributions, losses, mutation, normalizers, random
from support import assert_close, run_python
from tolerances import TOLERANCES


def released(part, release=1):
    """Return the "names", the "objects" or the "results" that a release pickled."""
    return pickle.loads((public.API.parent / f"public-{release}.pickle").read_bytes())[part]


@pytest.mark.quick
def test_names_and_signatures_are_the_listed_ones():
    """After adding to them, run `python tests/public.py`. No program may lose what it used."""
    assert public.api().splitlines() == public.API.read_text("utf-8").splitlines()


@pytest.mark.parametrize("release", [1, 2])
def test_a_pickled_function_or_class_opens_as_the_one_of_today(release):
    """A pickle names the module that defined it, so what moves stays importable from there."""
    names = released("names", release)
    assert "rlcore.losses.group_advantages" in names
    assert names == {path: pkgutil.resolve_name(path) for path in names}


def test_pickled_objects_behave_as_new_ones():
    saved, x = released("objects"), np.array([[0.5, -1.0, 2.0], [0.0, 1.5, -0.25]])
    for new in (
        distributions.Bernoulli(x),
        distributions.Categorical(x, mask=x > -1, temperature=2.0),
        distributions.DiagonalGaussian(x, 0.5),
        distributions.EpsilonGreedy(x, 0.25),
        distributions.EpsilonSoftmax(x, 0.25),
        distributions.Greedy(x),
        distributions.MultiCategorical(x, [1, 2]),
        distributions.SquashedGaussian(x, 0.5, low=0.0, high=3.0),
    ):
        old, actions = saved[type(new).__name__], new.sample(random.Generator(0))
        np.testing.assert_array_equal(old.sample(random.Generator(0)), actions)
        np.testing.assert_allclose(old.log_prob(actions), new.log_prob(actions), rtol=1e-14)
        np.testing.assert_allclose(old.kl(new), 0, atol=1e-14)
    np.testing.assert_array_equal(saved["Generator"].key(), random.Generator(3).key())
    assert saved["ERLMutation"] == mutation.ERLMutation(mut_strength=0.2)
    assert [saved["skip"](path) for path in ("0.weight", "1.weight")] == [False, True]
    assert saved["SumTree"].find([0.5, 1.5]).tolist() == [0, 2]


def use(name, thing):
    """Return some results of an object of the second release, which depend on all its parts."""
    x = np.array([[0.5, -1.0, 2.0], [0.0, 1.5, -0.25]], np.float32)
    if isinstance(thing, distributions.Distribution):
        return thing.sample_and_log_prob(random.Generator(0))
    if isinstance(thing, losses.TDT | losses.MultiBlank):
        logits = np.sin(np.arange(96.0)).reshape(1, 6, 2, 8)
        return losses.rnnt_loss(logits, [[1]], [6], [1], blank=4, topology=thing, from_logits=True)
    if isinstance(thing, decoding.Hypotheses):
        return decode(getattr(decoding, name), thing.state)[:4]
    if isinstance(thing, normalizers.PercentileScale):
        return thing.update(x).scale
    if isinstance(thing, normalizers.PopArt):
        return thing.update(x, x, x[0], unit_axis=-1)[1:]
    flags = (x[0] > 1, x[0] < 0) if isinstance(thing, normalizers.ReturnScale) else ()
    return thing.update(x[0], *flags).normalize(x[1])


def decode(decoder, state):
    def predictor(labels, state):
        return (np.cos(state + labels[:, None] * np.arange(3)),) * 2

    return decoder(predictor, np.add, 3 * np.sin(np.arange(12.0)).reshape(1, 4, 3), [4], state)


def test_pickled_objects_of_the_second_release_give_the_results_that_they_gave():
    objects, results = released("objects", 2), released("results", 2)
    assert len(objects) == 12
    for name, thing in objects.items():
        assert_close(use(name, thing), results[name], TOLERANCES["float32"])


@pytest.mark.quick
def test_the_support_table_is_current():
    assert public.support() == public.SUPPORT.read_text("utf-8")


def test_the_reference_has_every_public_module():
    pages = "".join(x.read_text("utf-8") for x in (public.ROOT / "docs" / "api").glob("*.md"))
    names = [line.partition("(")[0].split(".") for line in public.api().splitlines()]
    modules = {".".join(x for x in name[:-1] if x.islower()) for name in names}
    assert modules == set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))


def test_a_type_checker_sees_a_tensor_come_out_where_one_went_in(tmp_path):
    (tmp_path / "program.py").write_text(
        """
from typing import assert_type
import rlcore
from torch import Tensor

def step(x: Tensor, parameters: dict[str, Tensor]) -> None:
    assert_type(rlcore.losses.rnnt_loss(x, [[1]], [1], [1]), Tensor)
    assert_type(rlcore.returns.gae(x, x, x, x), tuple[Tensor, Tensor])
    assert_type(rlcore.distributions.Categorical(x).sample(), Tensor)
    assert_type(rlcore.distributions.SquashedGaussian(x, 1.0).log_prob(x), Tensor)
    assert_type(rlcore.mutation.erl_mutate(parameters, None), dict[str, Tensor])
    assert_type(rlcore.losses.huber_loss(x), int)
"""
    )
    (tmp_path / "torch.pyi").write_text("class Tensor: ...\n")  # reading Torch's takes a minute
    folders = tmp_path, public.ROOT, public.ROOT / "backends", public.ROOT / "kernels"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\ncache_dir = {tmp_path}\nmypy_path = {','.join(map(str, folders))}\n"
        "follow_imports = silent\nno_site_packages = True\n"
    )
    arguments = f"--config-file={tmp_path / 'mypy.ini'}", str(tmp_path / "program.py")
    output = run_python(["-m", "mypy", *arguments], check=False).stdout
    assert re.findall(r"program.py:(\d+): error: (.*?)  ", output) == [
        ("12", 'Expression is of type "Tensor", not "int"')
    ]
