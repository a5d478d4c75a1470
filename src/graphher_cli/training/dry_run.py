"""Training in miniature, so that a config which passes the checks also trains.

A real model plays an evaluation step, collects a rollout, updates and encodes a checkpoint. It is then thrown away.
"""

import math
from typing import Any

import gymnasium
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from graphher_cli.agent import evaluation
from graphher_cli.agent.agent import Agent, saved_model
from graphher_cli.buffers import EpisodeReplayBuffer
from graphher_cli.runs.tree import require_storable
from graphher_cli.training.inspection import Task
from graphher_cli.training.snapshot import get_model_state

STEPS = 2  # The fewest that PPO can normalise advantages over. Steps are dear on a real robot.
MOST_STEPS = 2 * (STEPS + 1)  # With its evaluation step, on the CPU and again on a GPU.
LEARNING_RATE = 1e-12  # Whether learning diverges is for the run to show, not for a batch of two.


def train_once(model: Any, recipe: dict[str, Any], task: Task, probed: EpisodeReplayBuffer) -> None:
    """Takes `model`, which was built on the probe's vector env, through each part of a run once.

    An off-policy model learns from the whole episodes in `probed`, so it need not wait for one of its own.
    """
    env, interface, rule = task.env, task.interface, task.rule
    model.policy.set_training_mode(False)
    one_step = gymnasium.wrappers.TimeLimit(env, 1)
    evaluation.play(Agent(model.policy, interface), one_step, rule, episodes=1, seed=0, max_steps=1)

    model.batch_size = STEPS
    model.lr_schedule = lambda _: LEARNING_RATE
    if hasattr(model, "rollout_buffer"):
        model.n_steps = model.rollout_buffer.buffer_size = STEPS
        model.n_epochs = 1
    else:
        model.replay_buffer.set_state(probed.get_state())
        model.actor_learning_rate = None
        model.learning_starts = 1  # One action is random, and the other is the policy's.
        model.train_freq = TrainFreq(STEPS, TrainFrequencyUnit.STEP)
        model.gradient_steps = 2 * STEPS  # This gives two updates, and TD3's actor learns on every second.
    model.learn(STEPS, log_interval=None)
    require_storable([get_model_state(model), model.env.get_state(), saved_model(model, recipe, interface, rule)])


def multiply_adds_per_sample(model: Any) -> float:
    """The arithmetic that an update spends on one sample, in all networks. `model` must have had its dry run."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        if hasattr(model, "rollout_buffer"):
            updates = 1
            model.train()
        else:
            model.fast_losses = None  # The counter sees only torch's own operations.
            updates = getattr(model, "policy_delay", 1)
            model.train(updates, STEPS)
    return counter.get_total_flops() / 2 / (updates * STEPS)


def batch_size(model: Any, n_envs: int) -> int:
    """The samples in each update of a model that has had no dry run. A2C learns from a whole rollout at once."""
    if hasattr(model, "rollout_buffer"):
        return int(min(getattr(model, "batch_size", math.inf), model.n_steps * n_envs))
    return int(model.batch_size)


def describe_updates(model: Any, n_envs: int) -> str:
    """How often a model that has had no dry run will update, in words."""
    if hasattr(model, "rollout_buffer"):
        rollout, batch = model.n_steps * n_envs, batch_size(model, n_envs)
        count = getattr(model, "n_epochs", 1) * math.ceil(rollout / batch)
        return f"{count / rollout:.3g} per step, in batches of {batch:,}"
    frequency, unit = model.train_freq
    rate = "1 per step"
    if model.gradient_steps >= 0:
        rate = f"{model.gradient_steps / frequency:.3g} per {unit.value}"
    return f"{rate}, in batches of {model.batch_size:,}, after step {model.learning_starts:,}"
