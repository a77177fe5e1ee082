"""The normalisers against those of Stable-Baselines3."""

import gymnasium
import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlcore.normalizers import ReturnScale, RunningMoments


def test_running_moments_differ_only_by_the_prior():
    batches = np.random.default_rng(0).normal(5, 3, size=(4, 10, 3))
    ours, theirs = RunningMoments.init(batches[0, 0]), RunningMeanStd(shape=(3,))
    prior = ours._replace(count=np.float64(1e-4))
    for batch in batches:
        ours = ours.update(batch)
        theirs.update(batch)
    with_prior = ours.merge(prior)
    np.testing.assert_allclose(with_prior.mean, theirs.mean, rtol=1e-12)
    np.testing.assert_allclose(with_prior.var, theirs.var, rtol=1e-12)


def test_observations_and_rewards_of_vec_normalize():
    def pendulum():
        return gymnasium.make("Pendulum-v1", max_episode_steps=7)

    envs = VecNormalize(DummyVecEnv([pendulum] * 4), gamma=0.9, clip_obs=1.5, clip_reward=1.5)
    envs.obs_rms.count = envs.ret_rms.count = 0  # no prior
    envs.seed(0)
    envs.reset()
    obs = envs.get_original_obs()
    moments, scale = RunningMoments.init(obs[0]).update(obs), ReturnScale.init(4, gamma=0.9)
    for actions in np.random.default_rng(0).uniform(-2, 2, size=(30, 4, 1)):
        their_obs, their_rewards, truncated, _ = envs.step(actions)
        obs, rewards = envs.get_original_obs(), envs.get_original_reward()
        moments, scale = moments.update(obs), scale.update(rewards, np.zeros(4, bool), truncated)
        np.testing.assert_allclose(moments.normalize(obs, clip=1.5), their_obs, atol=1e-5)
        np.testing.assert_allclose(scale.normalize(rewards, clip=1.5), their_rewards, atol=1e-5)
