"""Double DQN on CartPole, with environment, prioritized replay and learner in one jitted scan."""

import argparse
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import optax
from curves import save_curve

import rlcore

ENVS, BATCH_SIZE, TIME_LIMIT, SOLVED = 4, 128, 500, 475
STEPS_PER_ROUND, TARGET_EVERY, EXPLORATION_STEPS = 1000, 64, 3000

replay = rlcore.replay.pure.make(
    100_000, prioritized=True, n_step=5, num_envs=ENVS, autoreset="disabled"
)
optimizer = optax.adam(1e-3)


def reset(key, count):
    return jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)


def physics(obs, action):
    """Advance the cart and pole of Barto et al. (1983) by 20 ms, and say whether they failed."""
    _, speed, angle, spin = obs.T
    push = (20.0 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    pole_acc = (9.8 * jnp.sin(angle) - push * jnp.cos(angle)) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    cart_acc = push - pole_acc * jnp.cos(angle) / 22
    obs += 0.02 * jnp.stack([speed, cart_acc, spin, pole_acc], axis=1)
    return obs, (jnp.abs(obs[:, 0]) > 2.4) | (jnp.abs(obs[:, 2]) > jnp.radians(12))


def q_values(network, x):
    for weight, bias in network[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ network[-1][0] + network[-1][1]


def loss(network, target, batch):
    # The online network chooses the next action, and the target network gives its value.
    next_q = q_values(target, batch.next_obs), q_values(network, batch.next_obs)
    td_errors = rlcore.losses.double_q_learning(
        q_values(network, batch.obs), batch.action, batch.reward, batch.discount, *next_q
    )
    return jnp.mean(batch.weights * rlcore.losses.huber_loss(td_errors)), td_errors


def step(carry, t, key):
    """Act once in each environment, store the steps, and make one update."""
    network, target, opt_state, buffer, obs, episode_step = carry
    act_key, reset_key, sample_key = jax.random.split(jax.random.fold_in(key, t), 3)

    epsilon = jnp.maximum(0.05, 1 - t / EXPLORATION_STEPS)
    action = rlcore.distributions.EpsilonGreedy(q_values(network, obs), epsilon).sample(act_key)
    next_obs, terminated = physics(obs, action)
    truncated = episode_step + 1 == TIME_LIMIT
    buffer = replay.add(buffer, obs, action, jnp.ones(ENVS), next_obs, terminated, truncated)
    done = terminated | truncated
    obs, episode_step = (
        jnp.where(done[:, None], reset(reset_key, ENVS), next_obs),
        jnp.where(done, 0, episode_step + 1),
    )

    batch = replay.sample(buffer, sample_key, BATCH_SIZE, beta=jnp.minimum(1, 0.4 + t / 50_000))
    gradient, td_errors = jax.grad(loss, has_aux=True)(network, target, batch)
    buffer = replay.update_priorities(buffer, batch.ids, td_errors)
    updates, opt_state = optimizer.update(gradient, opt_state)
    network = optax.apply_updates(network, updates)
    target = optax.periodic_update(network, target, t, TARGET_EVERY)
    return (network, target, opt_state, buffer, obs, episode_step), None


@functools.partial(jax.jit, donate_argnums=0)  # so that the buffer is updated in place
def train(carry, start, key):
    return jax.lax.scan(
        functools.partial(step, key=key), carry, start + jnp.arange(STEPS_PER_ROUND)
    )[0]


@jax.jit
def evaluate(network, key):
    def act(carry, _):
        obs, running = carry
        obs, failed = physics(obs, q_values(network, obs).argmax(axis=1))
        return (obs, running & ~failed), running

    return (
        jax.lax.scan(act, (reset(key, 20), jnp.ones(20, bool)), length=TIME_LIMIT)[1].sum(0).mean()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=40, help="give up after this many")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()

    keys = iter(jax.random.split(jax.random.key(args.seed), 5 + 2 * args.rounds))
    network = [
        (jax.nn.initializers.lecun_uniform()(next(keys), shape), jnp.zeros(shape[1]))
        for shape in itertools.pairwise((4, 128, 128, 2))
    ]
    obs, zeros = reset(next(keys), ENVS), jnp.zeros(ENVS, int)
    buffer = replay.init({"obs": obs, "action": zeros})
    carry = network, jax.tree.map(jnp.copy, network), optimizer.init(network), buffer, obs, zeros

    curve, started = {}, time.perf_counter()
    for start in range(0, args.rounds * STEPS_PER_ROUND, STEPS_PER_ROUND):
        carry, steps = train(carry, start, next(keys)), (start + STEPS_PER_ROUND) * ENVS
        curve[steps] = float(evaluate(carry[0], next(keys)))
        print(f"{steps:7} steps, {time.perf_counter() - started:5.1f} s: {curve[steps]:.1f}")
        if curve[steps] >= 495:  # above SOLVED, so that new episodes pass too
            break

    score = evaluate(carry[0], next(keys))
    print(f"mean return over 20 new episodes: {score:.1f} ({SOLVED} solves the task)")
    if args.plot:
        save_curve(args.plot, curve, "Double DQN on CartPole, in one scan", goal=SOLVED)


if __name__ == "__main__":
    main()
