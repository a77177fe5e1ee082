"""Parts of PPO, SAC and Dreamer, each through rlcore and as a user would write it in Torch.

The functions in `PAIRS` have the form of those in `by_hand`. Those in `DRAWING` give other draws on
the two sides, so only their shapes can be compared.
"""

import math

import torch
import torch.nn.functional as F
from torch import distributions as td

import rlcore
from by_hand import ACTIONS, BATCH, Data
from rlcore import distributions, losses, normalizers

FEATURES, HORIZON, LATENTS, VOCABULARY = 17, 16, 32, 1000


def ppo_inputs(data):
    log_probs = data.variable()
    return log_probs, log_probs.detach() + 0.3 * data.normal(), data.normal()


def ppo_loss(device):
    log_probs, old_log_probs, advantages = ppo_inputs(Data(device))

    def ours():
        return (losses.ppo_loss(log_probs, old_log_probs, advantages),)

    def by_hand():
        ratios = (log_probs - old_log_probs).exp()
        return (-torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean(),)

    return ours, by_hand, [log_probs]


def ratio_statistics(device):
    log_probs, old_log_probs, _ = ppo_inputs(Data(device))

    def ours():
        return losses.ratio_statistics(log_probs, old_log_probs)

    @torch.no_grad()
    def by_hand():
        log_ratios = log_probs - old_log_probs
        changes = log_ratios.exp() - 1
        return (changes - log_ratios).mean(), (changes.abs() > 0.2).float().mean()

    return ours, by_hand, []


def masked_mean(device):
    data = Data(device)
    x, valid = data.variable(), data.normal() < 1

    def ours():
        return (losses.masked_mean(x, valid),)

    def by_hand():
        return (torch.where(valid, x, 0).sum() / valid.sum().clamp(min=1),)

    return ours, by_hand, [x]


def categorical_td(device):
    data, atoms = Data(device), torch.linspace(-10, 10, 51, device=device)
    logits, next_logits, (_, reward, discount) = (
        data.variable(51),
        data.normal(51),
        data.transition(),
    )

    def ours():
        loss = losses.categorical_td_learning(atoms, logits, reward, discount, atoms, next_logits)
        return (loss.mean(),)

    def by_hand():
        probs = next_logits.softmax(1)
        position = ((reward[:, None] + discount[:, None] * atoms).clamp(-10, 10) + 10) * 2.5
        lower = position.floor().clamp(max=49)
        to_upper, lower = probs * (position - lower), lower.long()
        target = torch.zeros_like(probs).scatter_add_(1, lower, probs - to_upper)
        return (F.cross_entropy(logits, target.scatter_add_(1, lower + 1, to_upper)),)

    return ours, by_hand, [logits]


def dreamers_bins(device):
    return losses.signed_expm1(torch.arange(-127, 128, device=device) * (20 / 127))


def cross_entropy(device):
    data = Data(device)
    logits, labels = data.variable(255), data.normal(255).softmax(1)

    def ours():
        return (losses.categorical_cross_entropy(labels, logits).mean(),)

    def by_hand():
        return (F.cross_entropy(logits, labels),)

    return ours, by_hand, [logits]


def to_two_hot(device):
    values, bins = 100 * Data(device).normal(), dreamers_bins(device)

    def ours():
        return (losses.transform_to_2hot(values, bins=bins),)

    def by_hand():
        x = values.clamp(bins[0], bins[-1])[:, None]
        upper = torch.bucketize(x, bins).clamp(min=1)
        share = (x - bins[upper - 1]) / (bins[upper] - bins[upper - 1])
        probs = torch.zeros(BATCH, 255, device=device).scatter_(1, upper - 1, 1 - share)
        return (probs.scatter_(1, upper, share),)

    return ours, by_hand, []


def from_two_hot(device):
    probs, bins = Data(device).normal(255).softmax(1), dreamers_bins(device)

    def ours():
        return (losses.transform_from_2hot(probs, bins=bins),)

    def by_hand():
        """Opposite bins are paired, as in Dreamer, so that equal probabilities give exactly 0."""
        return (((probs[:, 128:] - probs[:, :127].flip(1)) * bins[128:]).sum(1),)

    return ours, by_hand, []


def dpg_loss(device):
    data = Data(device)
    actions, slopes = data.variable(ACTIONS), data.normal(ACTIONS)

    def ours():
        return (losses.dpg_loss(actions, slopes, 1.0).mean(),)

    def by_hand():
        clipped = slopes * (1 / slopes.norm(dim=1, keepdim=True)).clamp(max=1)
        return ((0.5 * ((clipped + actions).detach() - actions) ** 2).mean(),)

    return ours, by_hand, [actions]


def clip_gradient(device):
    errors = Data(device).variable()

    def ours():
        return (losses.clip_gradient(errors, -1.0, 1.0).square().sum(),)

    def by_hand():
        copy = errors.clone()
        copy.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return (copy.square().sum(),)

    return ours, by_hand, [errors]


def trajectories(data):
    """Return rewards, two series of values, and terminations, all with time first."""
    *floats, noise = (data.normal(HORIZON).T.contiguous() for _ in range(4))
    return *floats, noise > 1.5


def gae_with_gaps(device):
    data = Data(device)
    rewards, values, next_values, terminated = trajectories(data)
    _, gamma, _, skipped = trajectories(data)
    gamma, valid = gamma.sigmoid(), ~skipped

    def ours():
        return rlcore.returns.gae(
            rewards, values, next_values, terminated, gamma=gamma, valid=valid
        )

    def by_hand():
        discounts = gamma * ~terminated
        deltas, factors = rewards + discounts * next_values - values, 0.95 * discounts
        advantages, last = torch.zeros_like(rewards), 0
        for t in reversed(range(HORIZON)):
            advantages[t] = last = torch.where(valid[t], deltas[t] + factors[t] * last, last)
        return advantages * valid, (advantages + values) * valid

    return ours, by_hand, []


def off_policy_returns(device):
    data = Data(device)
    rewards, q, next_values, terminated = trajectories(data)
    traces = trajectories(data)[0].sigmoid()

    def ours():
        return (
            rlcore.returns.off_policy_returns(rewards, q, next_values, terminated, traces=traces),
        )

    def by_hand():
        discounts = 0.99 * ~terminated
        targets = rewards + discounts * next_values
        for t in reversed(range(HORIZON - 1)):
            targets[t] += discounts[t] * traces[t + 1] * (targets[t + 1] - q[t + 1])
        return (targets,)

    return ours, by_hand, []


def pooled(mean, var, count, x):
    """Return the moments of `count` earlier samples and the rows of `x` together."""
    batch_var, batch_mean = torch.var_mean(x, 0, correction=0)
    share, gap = len(x) / (count + len(x)), batch_mean - mean
    return mean + share * gap, torch.lerp(var, batch_var, share) + share * (1 - share) * gap**2


def running_moments(device):
    data = Data(device)
    first, x = data.normal(FEATURES), data.normal(FEATURES)
    state = normalizers.RunningMoments.init(x[0]).update(first)

    def ours():
        return (state.update(x).normalize(x, clip=10.0),)

    def by_hand():
        mean, var = pooled(state.mean, state.var, BATCH, x)
        return (((x - mean) / (var + 1e-8).sqrt()).clamp(-10, 10),)

    return ours, by_hand, []


def return_scale(device):
    data = Data(device)
    rewards, terminated, truncated = data.normal(), data.normal() > 2, data.normal() > 2
    state = normalizers.ReturnScale.init(BATCH).update(data.normal(), terminated, truncated)

    def ours():
        new = state.update(rewards, terminated, truncated)
        return new.normalize(rewards), new.returns

    def by_hand():
        sums = rewards + 0.99 * state.returns
        _, var = pooled(state.moments.mean, state.moments.var, BATCH, sums)
        return rewards / (var + 1e-8).sqrt(), sums.masked_fill(terminated | truncated, 0)

    return ours, by_hand, []


def percentile_scale(device):
    x, levels = 500 * Data(device).normal(HORIZON), torch.tensor([0.05, 0.95], device=device)
    state = normalizers.PercentileScale.init().update(x)

    def ours():
        return (state.update(x).scale,)

    def by_hand():
        low, high = state.percentiles.lerp(x.quantile(levels), 0.01)
        return ((high - low).clamp(min=1),)

    return ours, by_hand, []


def pop_art(device):
    data = Data(device)
    targets, weight, bias = 9 * data.normal(), data.normal()[None], data.normal()[:1]
    state = normalizers.PopArt.init().update(targets, weight, bias, unit_axis=0)[0]

    def ours():
        new, *layer = state.update(targets, weight, bias, unit_axis=0)
        return new.normalize(targets), *layer

    def by_hand():
        mean = state.mean.lerp(targets.mean(), 3e-4)
        square = (state.var + state.mean**2).lerp(targets.square().mean(), 3e-4)
        old_std, std = (state.var + 1e-8).sqrt(), (square - mean**2 + 1e-8).sqrt()
        layer = weight * (old_std / std), (old_std * bias + state.mean - mean) / std
        return (targets - mean) / std, *layer

    return ours, by_hand, []


def concentrations(data):
    return [(1 + data.normal(ACTIONS).exp()).requires_grad_() for _ in range(2)]


def beta_scores(device):
    data = Data(device)
    parameters, old, x = concentrations(data), concentrations(data), data.normal(ACTIONS).sigmoid()
    old = [x.detach() for x in old]

    def ours():
        policy = distributions.Beta(*parameters)
        kl = distributions.Beta(*old).kl(policy)
        return ((policy.log_prob(x) + policy.entropy() + kl).mean(),)

    def by_hand():
        policy = td.Beta(*parameters)
        kl = td.kl_divergence(td.Beta(*old), policy)
        return ((policy.log_prob(x) + policy.entropy() + kl).sum(1).mean(),)

    return ours, by_hand, parameters


def beta_draw(device):
    parameters = concentrations(Data(device))

    def ours():
        action, log_prob = distributions.Beta(*parameters).sample_and_log_prob()
        return ((0.2 * log_prob - action.sum(1)).mean(),)

    def by_hand():
        policy = td.Beta(*parameters)
        action = policy.rsample()
        return ((0.2 * policy.log_prob(action) - action).sum(1).mean(),)

    return ours, by_hand, parameters


def truncated_draw(device):
    data = Data(device)
    mean, std = (
        x.requires_grad_() for x in (data.normal(ACTIONS).tanh(), data.normal(ACTIONS).sigmoid())
    )

    def ours():
        action, log_prob = distributions.TruncatedGaussian(mean, std).sample_and_log_prob()
        return ((0.2 * log_prob - action.sum(1)).mean(),)

    def by_hand():
        """This is right only while the mean is near the bounds or between them."""
        below, above = (torch.special.ndtr((bound - mean) / std) for bound in (-1, 1))
        noise = torch.special.ndtri(torch.lerp(below, above, torch.rand_like(mean)))
        log_probs = -0.5 * noise**2 - (std * (above - below)).log() - 0.5 * math.log(math.tau)
        return ((0.2 * log_probs - (mean + std * noise)).sum(1).mean(),)

    return ours, by_hand, [mean, std]


def one_hot_draw(device):
    data = Data(device)
    logits, weights = data.variable(LATENTS, LATENTS), data.normal(LATENTS, LATENTS)

    def ours():
        return ((weights * distributions.OneHotCategorical(logits, unimix=0.01).sample()).sum(),)

    def by_hand():
        probs = 0.99 * logits.softmax(2) + 0.01 / LATENTS
        return ((weights * td.OneHotCategoricalStraightThrough(probs).rsample()).sum(),)

    return ours, by_hand, [logits]


def top_k_draw(device):
    logits = 3 * Data(device).normal(VOCABULARY)

    def ours():
        return (distributions.Categorical(logits, top_k=50).sample(),)

    def by_hand():
        best, actions = logits.topk(50)
        return (actions.gather(1, best.softmax(1).multinomial(1))[:, 0],)

    return ours, by_hand, []


def top_p_draw(device):
    logits = 3 * Data(device).normal(VOCABULARY)

    def ours():
        return (distributions.Categorical(logits, top_p=0.9).sample(),)

    def by_hand():
        probs, actions = logits.softmax(1).sort(descending=True)
        kept = probs * (probs.cumsum(1) - probs < 0.9)
        return (actions.gather(1, kept.multinomial(1))[:, 0],)

    return ours, by_hand, []


def joint_scores(device):
    data = Data(device)
    logits, mean, std = data.variable(ACTIONS), data.variable(2), data.normal(2).sigmoid()
    action = {"gear": data.actions(), "steer": data.normal(2)}

    def ours():
        gear, steer = distributions.Categorical(logits), distributions.DiagonalGaussian(mean, std)
        policy = distributions.Joint({"gear": gear, "steer": steer})
        return ((policy.log_prob(action) + policy.entropy()).mean(),)

    def by_hand():
        parts = {
            "gear": td.Categorical(logits=logits),
            "steer": td.Independent(td.Normal(mean, std), 1),
        }
        return (sum(x.log_prob(action[key]) + x.entropy() for key, x in parts.items()).mean(),)

    return ours, by_hand, [logits, mean]


def dirichlet_draw(device):
    alpha = torch.full((BATCH, ACTIONS), 0.3, device=device)

    def ours():
        return (rlcore.random.dirichlet(None, alpha),)

    def by_hand():
        return (td.Dirichlet(alpha).sample(),)

    return ours, by_hand, []


PAIRS = {
    "ppo_loss": ppo_loss,
    "ratio_statistics": ratio_statistics,
    "masked_mean": masked_mean,
    "categorical_td_learning": categorical_td,
    "categorical_cross_entropy": cross_entropy,
    "transform_to_2hot, given bins": to_two_hot,
    "transform_from_2hot, given bins": from_two_hot,
    "dpg_loss": dpg_loss,
    "clip_gradient": clip_gradient,
    "gae, with valid and discounts": gae_with_gaps,
    "off_policy_returns": off_policy_returns,
    "RunningMoments: update and normalise": running_moments,
    "ReturnScale: update and normalise": return_scale,
    "PercentileScale of 4,096 returns": percentile_scale,
    "PopArt: update and normalise": pop_art,
    "Beta: log-prob, entropy and KL": beta_scores,
    "Joint: log-prob and entropy": joint_scores,
}
DRAWING = {
    "Beta: draw and log-prob": beta_draw,
    "TruncatedGaussian: draw and log-prob": truncated_draw,
    "OneHotCategorical: draw": one_hot_draw,
    "a top-k draw from 1,000 actions": top_k_draw,
    "a top-p draw from 1,000 actions": top_p_draw,
    "dirichlet": dirichlet_draw,
}
