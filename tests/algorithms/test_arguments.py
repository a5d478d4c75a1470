"""Every argument of SB3's algorithms and policies either changes what is learnt or is refused by name."""

import inspect
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
import yaml
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn
from toy_graph_envs import adapted

from graphher_cli import algorithms
from graphher_cli.errors import UsageError


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space, size=5, frozen=False):
        super().__init__(space, size)
        self.layer = nn.Linear(space.shape[0], size).requires_grad_(not frozen)

    def forward(self, observations):
        return self.layer(observations).tanh()


class ByKey(Encoder):
    def forward(self, observations):
        return self.layer(observations["observation"])


class Drift(gym.Env):
    """Three numbers that the action pushes, for four steps."""

    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-1, 1, 3).astype(np.float32), 0
        return self.state, {}

    def step(self, action):
        self.state, self.steps = self.state + np.float32(np.mean(action)), self.steps + 1
        return self.state, float(self.state[0]), False, self.steps == 4, {}


class Discounted(RolloutBuffer):
    def __init__(self, *args, factor=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.gamma *= factor


SDE, ENCODER = {"use_sde": True}, {"features_extractor_class": Encoder}
# For each argument: a value that is not its default, and the arguments that it needs beside it to have any effect.
ALGORITHM_ARGUMENTS = {
    "learning_rate": (0.05, {}),
    "buffer_size": (6, {}),
    "learning_starts": (9, {}),
    "batch_size": (8, {}),
    "tau": (0.5, {}),
    "gamma": (0.5, {}),
    "train_freq": (3, {}),
    "gradient_steps": (3, {}),
    "action_noise": (NormalActionNoise(np.zeros(2), np.ones(2)), {}),
    "replay_buffer_class": (ReplayBuffer, {}),
    "replay_buffer_kwargs": ({"n_steps": 4}, {}),
    "n_steps": (4, {}),
    "policy_delay": (3, {}),
    "target_policy_noise": (0.01, {}),
    "target_noise_clip": (0.01, {}),
    "ent_coef": (0.3, {}),
    "target_update_interval": (9, {}),
    "target_entropy": (5.0, {}),
    "top_quantiles_to_drop_per_net": (9, {}),
    "use_sde": (True, {}),
    "sde_sample_freq": (1, SDE),
    "use_sde_at_warmup": (True, SDE),
    "exploration_fraction": (1.0, {}),
    "exploration_initial_eps": (0.0, {"exploration_fraction": 1.0}),
    "exploration_final_eps": (1.0, {}),
    "max_grad_norm": (1e-4, {}),
    "n_epochs": (3, {}),
    "gae_lambda": (0.5, {}),
    "clip_range": (1e-4, {}),
    "clip_range_vf": (1e-4, {}),
    "normalize_advantage": (lambda default: not default, {}),
    "vf_coef": (0.01, {}),
    "target_kl": (1e-9, {}),
    "rms_prop_eps": (0.1, {}),
    "use_rms_prop": (False, {}),
    "rollout_buffer_class": (Discounted, {}),
    "rollout_buffer_kwargs": ({"factor": 0.1}, {"rollout_buffer_class": Discounted}),
    "seed": (1, {}),
}
POLICY_ARGUMENTS = {
    "net_arch": ([3], {}),
    "activation_fn": (nn.ELU, {}),
    "features_extractor_class": (Encoder, {}),
    "features_extractor_kwargs": ({"size": 2}, ENCODER),
    "share_features_extractor": (lambda default: not default, ENCODER),
    "optimizer_class": (torch.optim.SGD, {}),
    "optimizer_kwargs": ({"eps": 0.1, "foreach": True}, {}),
    "n_critics": (3, {}),
    "n_quantiles": (7, {}),
    "ortho_init": (lambda default: not default, {}),
    "log_std_init": (1.0, SDE),
    "use_expln": (True, SDE | {"log_std_init": 1.0}),
    "full_std": (False, SDE),
    "clip_mean": (1e-3, SDE),
    "squash_output": (True, SDE),
}
# These do not bear on what is learnt, or have a test of their own below.
OTHERS = {
    *("self", "policy", "env", "policy_kwargs", "device", "verbose", "tensorboard_log", "stats_window_size"),
    *("_init_setup_model", "optimize_memory_usage", "observation_space", "action_space", "lr_schedule"),
    "normalize_images",
}


def build(name, policy="MlpPolicy", policy_kwargs=None, env=None, **options):
    policy_kwargs = ({"width": 4, "depth": 1} if policy == "GnnPolicy" else {"net_arch": [8]}) | (policy_kwargs or {})
    if "use_sde" in policy_kwargs:
        options["use_sde"] = policy_kwargs.pop("use_sde")
    if policy == "GnnPolicy":
        env = adapted("Whispers", 8, action="sign" if name == "DQN" else "value")
    env = env or Drift(spaces.Discrete(2) if name == "DQN" else spaces.Box(-1, 1, (2,)))
    brief = {
        "PPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
        "A2C": {"n_steps": 8},
        "DQN": {"learning_starts": 4, "batch_size": 4, "train_freq": 4, "target_update_interval": 4},
    }.get(name, {"learning_starts": 4, "batch_size": 4, "train_freq": 4})
    options = {"seed": 0, "device": "cpu", "learning_rate": 0.01} | brief | options
    return getattr(algorithms, name)(policy, env, policy_kwargs=policy_kwargs, **options)


def learnt(*args, **kwargs):
    model = build(*args, **kwargs)
    model.set_logger(Logger(None, []))
    return torch.cat([weights.flatten() for weights in model.learn(16).policy.parameters()]).tolist()


def changes(table, function):
    """For each of the function's arguments: its name, a change to it, and what that change needs beside it."""
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in OTHERS:
            value, needed = table[name]
            yield name, {name: value(parameter.default) if inspect.isfunction(value) else value}, needed


def stock(name):
    return getattr(sb3_contrib if name == "TQC" else sb3, name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("name", ["TD3", "TQC", "DQN", "PPO", "A2C"])  # DDPG and SAC have no others.
def test_each_argument_of_the_algorithm_changes_what_is_learnt(name):
    plain = learnt(name)
    assert learnt(name) == plain
    ignored = [
        argument
        for argument, change, needed in changes(ALGORITHM_ARGUMENTS, stock(name).__init__)
        if learnt(name, **needed | change) == (learnt(name, **needed) if needed else plain)
    ]
    assert ignored == []


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["MlpPolicy", "GnnPolicy"])
@pytest.mark.parametrize("name", ["TD3", "TQC", "DQN", "PPO"])
def test_each_argument_of_the_policy_changes_what_is_learnt_or_is_refused_by_name(name, policy):
    plain, ignored = learnt(name, policy), []
    table = POLICY_ARGUMENTS | {"use_sde": (True, {})}
    for argument, change, needed in changes(table, stock(name).policy_aliases["MlpPolicy"].__init__):
        if policy == "GnnPolicy" and argument in ("ortho_init", "share_features_extractor", *ENCODER.keys()):
            change, needed = {argument: Encoder if argument in ENCODER else True}, {}
        try:
            if learnt(name, policy, needed | change) == (learnt(name, policy, needed) if needed else plain):
                ignored.append(argument)
        except UsageError as error:
            assert any(key in str(error) for key in needed | change), argument
            assert policy == "GnnPolicy" or argument == "share_features_extractor"
    assert ignored == []


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_on_policy_algorithms_learn_through_a_features_extractor_as_sb3s_do(name, shared):
    policy_kwargs = ENCODER | {"net_arch": [8], "share_features_extractor": shared}
    options = {"n_steps": 8, "seed": 0, "learning_rate": 0.01} | ({"batch_size": 8} if name == "PPO" else {})
    ours, theirs = (
        cls("MlpPolicy", Drift(spaces.Box(-1, 1, (2,))), policy_kwargs=dict(policy_kwargs), **options).learn(16)
        for cls in (getattr(algorithms, name), stock(name))
    )
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), atol=1e-4, rtol=1e-3)
    ours.save("model")
    observation = np.ones(3, np.float32)
    expected = theirs.predict(observation, deterministic=True)[0]
    assert type(ours).load("model").predict(observation, deterministic=True)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["TD3", "DQN"])
def test_a_frozen_encoder_stays_as_it_is_while_the_rest_learns(name):
    model = build(name, policy_kwargs=ENCODER | {"features_extractor_kwargs": {"frozen": True}})
    before = {key: value.clone() for key, value in model.policy.state_dict().items()}
    after = model.learn(24).policy.state_dict()
    moved = [key for key in after if "target" not in key and not torch.equal(before[key], after[key])]
    assert moved and not any("features_extractor" in key for key in moved)


@pytest.mark.parametrize("extractor", [CombinedExtractor, NatureCNN, ByKey])
@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_an_extractor_that_needs_a_dict_or_an_image_is_refused(name, extractor):
    with pytest.raises(UsageError, match=f"features_extractor_class={extractor.__name__}.*one flat vector"):
        build(name, policy_kwargs={"features_extractor_class": extractor})


def test_normalize_images_is_refused_only_where_there_is_an_image():
    image = spaces.Box(0, 255, (4, 4, 3), np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda _: image.sample(), image)
    with pytest.raises(UsageError, match="normalize_images"):
        build("PPO", policy_kwargs={"normalize_images": True}, env=env)
    assert learnt("PPO", policy_kwargs={"normalize_images": True}) == learnt("PPO")


def test_optimize_memory_usage_changes_nothing_also_when_learning_starts_again():
    weights = [build("TD3", optimize_memory_usage=on).learn(12).learn(12).policy.state_dict() for on in (True, False)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_stock_policy_and_a_stock_buffer_for_graphs_are_refused(tmp_path):
    sb3.TD3("MlpPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs={"net_arch": [8]}).save(tmp_path / "stock")
    with pytest.raises(UsageError, match="policy=TD3Policy has no input pipeline"):
        algorithms.TD3.load(tmp_path / "stock")
    with pytest.raises(UsageError, match="policy=TD3Policy has no input pipeline"):
        build("TD3", sb3.td3.MlpPolicy)
    with pytest.raises(UsageError, match="replay_buffer_class=DictReplayBuffer cannot hold graphs"):
        build("TD3", "GnnPolicy", replay_buffer_class=DictReplayBuffer)


@pytest.mark.parametrize(("train_freq", "updates"), [(1, 20), (4, 5)])
def test_train_freq_alone_means_what_it_means_in_sb3(train_freq, updates):
    options = {"learning_starts": 4, "batch_size": 4, "train_freq": train_freq, "policy_kwargs": {"net_arch": [4]}}
    for cls in (algorithms.TD3, sb3.TD3):
        assert cls("MlpPolicy", gym.make("Pendulum-v1", max_episode_steps=4), **options).learn(24)._n_updates == updates


def preset(name):
    """The values of conf/algo/NAME.yaml, on top of those of the preset that it extends."""
    values = yaml.safe_load((Path(__file__).parents[2] / "conf" / "algo" / f"{name}.yaml").read_text())
    values = (preset(values.pop("defaults")[0]) if "defaults" in values else {}) | values
    if ratio := re.fullmatch(r"\$\{updates_per_step:(.*)\}", str(values.get("gradient_steps"))):
        values["gradient_steps"] = round(float(ratio[1]) * values["train_freq"])
    return values
