"""The actions that an off-policy algorithm takes while it trains."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from graphher_cli.algorithms.play import Play, Player
from graphher_cli.buffers import HindsightReplayBuffer, Relay
from graphher_cli.spaces.graphs import Batch, pad_rows, row_shape
from graphher_cli.spaces.keys import ACHIEVED_GOAL, COUNTS, DESIRED_GOAL, HELPER, NODES


class VariedNoise(OrnsteinUhlenbeckActionNoise):
    """Correlated noise that is full, small or next to nothing for a whole episode.

    Under steady noise, a policy never meets the places where it would stall by itself, just short of a tight goal.
    """

    def reset(self) -> None:
        """Draws the next episode's size."""
        super().reset()
        self.size = float(np.random.choice([1, 0.3, 0.03]))

    def __call__(self) -> np.ndarray:
        return self.size * super().__call__()


@dataclass
class Explorer:
    """Turns a policy's actions into exploring ones, by noise and random actions. Actions are (rows, values) in [-1, 1].

    A subclass adds guidance: other goals for the policy in `task`, or actions of its own in `steer`.
    """

    noise: float = 0.0
    random_share: float = 0.0

    def task(self, batch: Batch) -> Batch:
        """The observations that the policy chooses its actions for."""
        return batch

    def perturb(self, actions: np.ndarray, rows_per_env: np.ndarray) -> np.ndarray:
        """Adds Gaussian noise, and replaces all the rows of some envs by random actions."""
        if self.noise:
            actions = actions + np.random.normal(0, self.noise, actions.shape)
        if self.random_share:
            at_random = np.repeat(np.random.random(len(rows_per_env)) < self.random_share, rows_per_env)
            actions[at_random] = np.random.uniform(-1, 1, actions[at_random].shape)
        return actions

    def steer(self, batch: Batch, actions: np.ndarray, step: int) -> np.ndarray:
        """Has the last word on the actions at a run's `step`, the random ones before learning starts included."""
        return actions


@dataclass(kw_only=True)
class RelayExplorer(Explorer):
    """Also leads the effector to the object by the relay's helper task, and works its fingers."""

    relay: Relay
    rng: np.random.Generator

    def task(self, batch: Batch) -> Batch:
        """Sets the helper task in a share of the observations whose effector is far from the object."""
        if not (relay := self.relay).guide_share:
            return batch
        effector, target = relay.achieved(batch), relay.desired(batch)
        drawn = torch.from_numpy((self.rng.random(len(target)) < relay.guide_share) & ~self._letting_go(batch))
        is_far = (effector - target).norm(dim=1, keepdim=True) > relay.guide_distance
        helper = drawn[:, None].to(target.device) & is_far
        guided = Batch(batch | {HELPER: helper.float()})
        guided[ACHIEVED_GOAL] = torch.where(helper, effector, batch[ACHIEVED_GOAL])
        guided[DESIRED_GOAL] = torch.where(helper, target, batch[DESIRED_GOAL])
        return guided

    def steer(self, batch: Batch, actions: np.ndarray, step: int) -> np.ndarray:
        """In a share of the actions, closes the fingers at the object and opens them elsewhere.

        A lift needs them shut for several steps on end, which independent noise hardly ever brings about.
        """
        relay = self.relay
        if relay.grip_action is None or not relay.grip_share:
            return actions
        distance = (relay.achieved(batch) - relay.desired(batch)).norm(dim=1).cpu().numpy()
        reflex = np.where(distance < relay.guide_distance / 2, relay.grip_closes, -relay.grip_closes)
        share = relay.grip_share * 0.5 ** (step / (relay.grip_half_life or math.inf))
        drawn = (np.random.random(len(actions)) < share) & ~self._letting_go(batch)
        actions[drawn, relay.grip_action] = reflex[drawn]
        return actions

    def _letting_go(self, batch: Batch) -> np.ndarray:
        """Whether each object is placed and is to be left, so that the relay must not interfere.

        A hand that is steered back would topple its work, and n-step returns would blame that on its leaving.
        """
        if not self.relay.release:
            return np.zeros(len(batch[ACHIEVED_GOAL]), bool)
        return (batch[DESIRED_GOAL] - batch[ACHIEVED_GOAL]).norm(dim=1).cpu().numpy() <= self.relay.guide_distance / 2


class Exploration(OffPolicyAlgorithm):
    """The part of `TunedOffPolicy` that chooses actions with an `Explorer`, and with guided play."""

    policy: Any
    env: Any
    _last_obs: Any
    exploration_noise = random_action_share = 0.0
    play: Play | None = None
    player: Player | None = None
    planner: Any = None  # A run may set one, which gives the policy waypoints in the place of the env's goals.

    def _setup_play(self) -> None:
        if self.play is not None:
            self.play.require_fit(self.observation_space, self.action_space)
            self.player = Player(self.play)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "player", "planner"]

    @property
    def _play_state(self) -> dict[str, Any] | None:
        return self.player.get_state() if self.player else None

    @_play_state.setter
    def _play_state(self, state: dict[str, Any] | None) -> None:
        if self.player and state:
            self.player.set_state(state)

    def _store_transition(
        self, buffer: Any, action: Any, observation: Any, rewards: Any, dones: Any, infos: Any
    ) -> None:
        if self.player:
            self.player.observe(observation, rewards, dones, infos)
        super()._store_transition(buffer, action, observation, rewards, dones, infos)
        self._last_episode_starts = dones.copy()

    def _guided_observations(self) -> Any:
        """What the policy acts on. It must be asked for once at every step. The buffer still gets the env's goals."""
        return self.planner.guide(self._last_obs, self._last_episode_starts) if self.planner else self._last_obs

    @property
    def explorer(self) -> Explorer:
        """The explorer that the model's present arguments ask for. A relay's draws from the buffer's generator."""
        buffer = self.replay_buffer
        if isinstance(buffer, HindsightReplayBuffer) and buffer.relay is not None:
            return RelayExplorer(self.exploration_noise, self.random_action_share, relay=buffer.relay, rng=buffer.rng)
        return Explorer(self.exploration_noise, self.random_action_share)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Noise and random actions are drawn for real nodes only, so padding never changes a run."""
        policy, explorer = self.policy, self.explorer
        batch = policy.to_batch(self._guided_observations())
        rows = self._last_obs[COUNTS][:, 0] if policy.per_node else np.ones(n_envs, int)
        warms_up = self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup)
        if warms_up or (self.player and self.player.steering == n_envs):  # Play replaces these actions.
            scaled = np.random.uniform(-1, 1, (rows.sum(), math.prod(row_shape(self.action_space))))
        else:
            scaled = explorer.perturb(self._greedy(batch), rows)
        scaled = explorer.steer(batch, scaled, self.num_timesteps)
        if policy.per_node:
            scaled = pad_rows(torch.from_numpy(scaled), torch.tensor(rows), self._last_obs[NODES].shape[1]).numpy()
        scaled = scaled.reshape(n_envs, *self.action_space.shape or ())
        if action_noise is not None:
            scaled = scaled + action_noise()
        for env in self.player.steer(self._last_obs, scaled) if self.player else ():
            self.env.set_attr("truncates", True, env)
        scaled = scaled.clip(-1, 1).astype(np.float32)
        return policy.unscale_action(scaled), scaled

    def _greedy(self, batch: Batch) -> np.ndarray:
        """The policy's own actions in [-1, 1], for the explorer's task."""
        with torch.no_grad():
            actions = self.policy.scaled_action(self.explorer.task(batch), deterministic=False, exploring=True)
        return actions.cpu().numpy()
