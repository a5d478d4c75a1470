"""What the learner pipeline is given, where it runs, and what the algorithms log for the diagnosis."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from training.test_other_device import AWAY, PretendedDevice

from graphher_cli import algorithms
from graphher_cli.algorithms.sampling import learner_names
from graphher_cli.pipelines import Piece, Pipeline

KEYS = ["action", "reward", "x", "next.x", "observation.action"]


class Named(gym.Env):
    """Key number i holds 100 i plus the step's number, and every reward is -7."""

    observation_space = spaces.Dict({key: spaces.Box(0, 999, (1,)) for key in KEYS})
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = -1
        return self.step(None)[0], {}

    def step(self, action):
        self.steps += 1
        observation = {key: np.float32([100 * number + self.steps]) for number, key in enumerate(KEYS)}
        return observation, -7.0, False, self.steps == 4, {}


def build(name, env="Pendulum-v1", **options):
    brief = {"PPO": {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, "A2C": {"n_steps": 8}}
    options = brief.get(name, {"learning_starts": 4, "batch_size": 8, "train_freq": 4}) | options
    env = gym.make(env, max_episode_steps=4) if isinstance(env, str) else env
    return getattr(algorithms, name)("MultiInputPolicy", env, policy_kwargs={"net_arch": [8]}, seed=0, **options)


def test_observation_keys_named_as_the_transitions_own_parts_keep_their_values():
    pieces = {"reward_scale": {"scale": 2.0}, "shift": {"positions": {"observation.reward": [0]}, "distance": 0.25}}
    model = build("TD3", Named(), learner_pipeline=pieces).learn(8)
    (batch,) = model._minibatches(1, 20)
    first = torch.tensor([100.0 * KEYS.index(key) for key in sorted(KEYS)])
    steps = batch.inputs[:, :1]
    assert torch.equal(batch.inputs.round(), first + steps)
    assert torch.equal(batch.next_inputs.round(), first + steps + 1)
    assert (batch.inputs != batch.inputs.round()).any(0).tolist() == [key == "reward" for key in sorted(KEYS)]
    assert (batch.rewards == -14).all() and batch.actions.abs().max() <= 1


PARTS = st.lists(st.sampled_from(["next", "observation", "action", "reward"]), min_size=1, max_size=3)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.sets(PARTS.map(".".join), min_size=1, max_size=12))
def test_no_two_parts_of_a_transition_share_a_name(keys):
    names = learner_names(sorted(keys))
    transition = ["action", "reward", *names.values(), *(f"next.{name}" for name in names.values())]
    assert len(set(transition)) == 2 + 2 * len(keys)
    assert all(names[key] == key for key in keys if key.startswith("observation"))


class Bonus(Piece):
    def __init__(self):
        super().__init__()
        self.register_buffer("bonus", torch.ones(1))

    def forward(self, batch, call):
        return batch | {"reward": batch["reward"] + self.bonus}


class Encoding(Piece):
    def __init__(self, frozen=False):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3).requires_grad_(not frozen)


def test_a_piece_with_weights_to_train_warns_and_names_the_place_for_an_encoder(recwarn):
    algorithms.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"pipeline": Pipeline([Encoding(frozen=True)])})
    assert not [warning for warning in recwarn if "trainable" in str(warning.message)]
    with pytest.warns(UserWarning, match="'encoding' has trainable parameters.*features_extractor_class"):
        algorithms.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"pipeline": Pipeline([Encoding()])})


@pytest.mark.parametrize("name", ["TD3", "PPO"])
def test_the_learner_pipeline_runs_on_the_device(name):
    with PretendedDevice():
        model = build(name, learner_pipeline=Pipeline([Bonus()]), device=AWAY).learn(16)
        assert model._n_updates and model.learner_pipeline[0].bonus.device == AWAY


def test_the_learner_pipeline_is_saved_from_the_cpu_and_goes_back(monkeypatch):
    with PretendedDevice():
        model, seen = build("TD3", learner_pipeline=Pipeline([Bonus()]), device=AWAY), []
        monkeypatch.setattr(
            "stable_baselines3.common.base_class.save_to_zip_file",
            lambda _, data, **__: seen.append(data["learner_pipeline"][0].bonus.device.type),
        )
        model.save("model")
        assert seen == ["cpu"] and model.learner_pipeline[0].bonus.device == AWAY


@pytest.mark.parametrize("name", algorithms.__all__)
def test_every_algorithm_logs_its_updates_also_before_the_first(name):
    model, logged = build(name, "CartPole-v1" if name == "DQN" else "Pendulum-v1"), []
    model.learn(16, lambda *_: logged.append(model.logger.name_to_value["train/n_updates"]) or True, log_interval=None)
    assert logged[0] == 0 and model.logger.name_to_value["train/n_updates"] == model._n_updates > 0
    assert ("train/actions_at_bound_share" in model.logger.name_to_value) == (name != "DQN")


@pytest.mark.parametrize(("name", "layer"), [("DDPG", "actor.mu.2"), ("SAC", "actor.mu"), ("A2C", "action_net")])
def test_the_share_of_actions_at_a_bound_counts_the_policys_own_values(name, layer):
    box = spaces.Box(np.float32([0, -3, -3, 5]), np.float32([1, 3, 3, 7]))
    env = gym.wrappers.TransformAction(gym.make("Pendulum-v1", max_episode_steps=4), lambda action: action[:1], box)
    model = build(name, env, learning_rate=1e-9)
    with torch.no_grad():
        output = model.policy.get_submodule(layer)
        output.weight.zero_()
        output.bias.copy_(torch.tensor([50.0, -50.0, 0.0, 50.0]))
        if name == "SAC":
            model.actor.log_std.bias.fill_(-20)
    assert model.learn(8, log_interval=None).logger.name_to_value["train/actions_at_bound_share"] == 0.75


@pytest.mark.parametrize("name", ["TD3", "DQN"])
def test_the_share_of_clamped_targets_leaves_out_those_that_only_touch_a_bound(name):
    def share(**options):
        env = gym.make("CartPole-v1" if name == "DQN" else "Pendulum-v1", max_episode_steps=4)
        model = build(name, gym.wrappers.TransformReward(env, lambda _: 1.0), **options)
        return model.learn(8, log_interval=None).logger.name_to_value.get("train/targets_at_clamp_share")

    # Every value must be 1 / (1 - gamma), which an untrained network's targets are only when gamma is 0.
    assert (share(bound_targets=True), share(bound_targets=True, gamma=0.0), share()) == (1, 0, None)
