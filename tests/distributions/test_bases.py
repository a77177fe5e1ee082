"""Reading a distribution back, printing it, and building on the public base classes."""

import dataclasses
import pydoc

import jax
import numpy as np
import pytest
import torch
from scipy import stats

import rlcore
from rlcore import distributions as D
from support import assert_close, assert_equal

KEY = np.uint32([0, 1])
X = np.array([[0.5, -0.25, 0.0], [1.0, -2, 0.25]])
transforming = pytest.mark.only("torch", "jax", kernels=True)


def test_logits_give_the_same_distribution_again(lib):
    x = lib(X)
    for given, again in (
        (D.Categorical(x, mask=x > -1, temperature=0.5), D.Categorical),
        (D.EpsilonGreedy(x, 0.3), D.Categorical),
        (D.MultiCategorical(x, (1, 2)), lambda logits: D.MultiCategorical(logits, (1, 2))),
        (D.Bernoulli(probs=lib([0.0, 0.25, 1.0])), D.Bernoulli),
    ):
        assert_close(again(given.logits).probs, given.probs)


def test_parameters_are_read_back_in_full_shape(lib):
    ones = np.ones_like(X)
    for cls in (D.SquashedGaussian, D.TruncatedGaussian):
        given = cls(lib(X), 0.5, high=[1, 2, 3])
        assert_equal(
            (given.mean, given.std, given.low, given.high), (X, ones / 2, -ones, ones * [1, 2, 3])
        )
    given = D.Beta(lib(ones), 3)
    assert_equal((given.alpha, given.beta, given.mean), (ones, 3 * ones, ones / 4))


def test_help_shows_a_parameters_own_docstring():
    assert "The lower bounds" in pydoc.render_doc(D.Beta)


def test_batch_shapes_and_reprs(lib):
    x = lib(X)
    shown = {
        "Categorical(batch_shape=(2,), num_actions=3)": D.Categorical(x),
        "MultiCategorical(batch_shape=(2,), num_actions=(1, 2))": D.MultiCategorical(x, (1, 2)),
        "Bernoulli(batch_shape=(2, 3))": D.Bernoulli(x),
        "OneHotCategorical(batch_shape=(2,), num_actions=3)": D.OneHotCategorical(x),
        "Beta(batch_shape=(2,), dimensions=3)": D.Beta(x + 3, 1.0),
        "Joint([DiagonalGaussian(batch_shape=(2,), dimensions=3)])": D.Joint(
            [D.DiagonalGaussian(x, 1)]
        ),
    }
    for text, given in shown.items():
        assert repr(given) == text
        assert given.batch_shape == tuple(given.log_prob(given.sample(KEY)).shape)


def test_a_subclass_may_assign_the_names_that_can_be_read():
    class Policy(D.SquashedGaussian):
        def __init__(self, mean):
            self.mean, self.std, self.base, self.low, self.batch_shape = "abcde"
            super().__init__(mean, 1.0)

        def sample_and_log_prob(self, rng=None, shape=()):
            x, log_prob = super().sample_and_log_prob(rng, shape)
            return -x, log_prob

    policy = Policy(X)
    assert (policy.mean, policy.std, policy.base, policy.low, policy.batch_shape) == tuple("abcde")
    assert_equal(policy.sample(KEY), -D.SquashedGaussian(X, 1.0).sample(KEY))


def new_classes():
    """Return subclasses of which no framework has heard yet."""

    @dataclasses.dataclass(frozen=True, repr=False)
    class Logistic(D.Distribution):
        centre: object
        scale: float = 2.0

        def sample(self, rng=None, shape=()):
            u = rlcore.random.uniform(rng, (*shape, *self.centre.shape))
            return self.centre + self.scale * rlcore.namespace(self.centre).log(u / (1 - u))

        def log_prob(self, x):
            z = (x - self.centre) / self.scale
            return -z - 2 * rlcore.namespace(z).log1p(rlcore.namespace(z).exp(-z)) - 0.693147

    class Sharpened(D.Discrete):
        def __init__(self, logits):
            super().__init__(2 * logits, mask=logits > -1)

    return Logistic, Sharpened


@transforming
def test_subclasses_of_the_bases_pass_through_transforms(lib):
    logistic, sharpened = new_classes()
    x = lib(X)

    def score(first, second, y):
        return first.log_prob(y).sum(-1) + second.kl(D.Categorical(y)), type(first)(y)

    arguments = logistic(x), sharpened(x), x + 1
    expected = D.Categorical(2 * x, mask=x > -1).kl(D.Categorical(x)) + 3 * stats.logistic(
        0, 2
    ).logpdf(1)
    for transform in (lib.compile, lib.transforms.vmap):
        result, returned = transform(score)(*arguments)
        assert_close((result, returned.centre), (expected, X + 1))


@transforming
def test_a_subclass_gets_the_other_methods_or_a_clear_refusal(lib):
    given = new_classes()[0](lib(X[:, 0]))
    assert (repr(given), given.batch_shape) == ("Logistic(centre.shape=(2,))", (2,))
    assert given.sample_and_log_prob(lib(KEY), 3)[1].shape == (3, 2)
    joint = D.Joint({"own": given, "other": D.Categorical(lib(X))})
    x, log_probs = joint.sample_and_log_prob(lib(KEY))
    assert_close(log_probs, joint.log_prob(x))
    for call in (given.entropy, given.mode, lambda: given.kl(given)):
        with pytest.raises(NotImplementedError, match="Logistic does not define"):
            call()


@pytest.mark.only("jax", kernels=True)
def test_a_distribution_of_placeholders_can_be_printed(lib):
    for given in (D.Categorical(lib(X)), D.Beta(lib(X + 3), 1), new_classes()[0](lib(X))):
        assert repr(jax.tree.map(lambda _: None, given)) == f"{type(given).__name__}(...)"


def test_a_subclass_that_takes_no_key_is_never_sampled_unasked():
    class Coin(D.Distribution):
        def sample(self, rng=None, shape=()):
            return rng.integers(2, size=(*shape, 2))

        def log_prob(self, x):
            return np.full(x.shape, np.log(0.5))

    joint = D.Joint([Coin(), D.Categorical(X)])
    assert repr(joint).startswith("Joint([Coin(...)")
    assert joint.sample_and_log_prob(np.random.default_rng(0))[1].shape == joint.batch_shape == (2,)
    with pytest.raises(TypeError, match="Coin must define batch_shape"):
        _ = Coin().batch_shape


def test_a_module_keeps_its_own_parameters():
    class Policy(torch.nn.Module, D.DiagonalGaussian):
        def __init__(self, mean, std):
            torch.nn.Module.__init__(self)
            self.mean = mean
            D.DiagonalGaussian.__init__(self, 2 * mean, 2 * std)
            self.std = std

    mean, std = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    policy = Policy(mean, std)
    assert policy.mean is mean
    assert policy.std is std
    assert policy.batch_shape == ()
