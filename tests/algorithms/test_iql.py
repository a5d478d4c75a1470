"""IQL's losses, and its two sets of goals."""

import pytest
import torch
from stable_baselines3.common.logger import Logger
from toy_goal_envs import make
from toy_graph_envs import adapted

from graphher_cli.algorithms import IQL
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.envs.adapter import AdaptedEnv


def filled(env, policy="MultiInputPolicy", **options):
    model = IQL(policy, env, replay_buffer_class=HindsightReplayBuffer, learning_starts=999, seed=0, **options)
    model.learn(100).set_logger(Logger(None, []))
    return model


@pytest.mark.parametrize("graphs", [False, True])
def test_a_replay_gives_the_same_gradients(graphs, gradients_and_metrics):
    def one_update(replayed):
        env = (adapted("Tanks"), "GnnPolicy") if graphs else (AdaptedEnv(make("Puck")),)
        model = filled(*env, policy_delay=1, policy_kwargs={"width": 8} if graphs else {"net_arch": [16]})
        return gradients_and_metrics(model, 16, replayed=replayed)

    torch.testing.assert_close(one_update(True), one_update(False), atol=1e-4, rtol=1e-3)


def test_the_value_is_an_expectile_of_the_actions_values():
    model = filled(AdaptedEnv(make("Puck")), expectile=0.8, policy_kwargs={"net_arch": []})
    batch = model._minibatches(1, 2)[0]
    model.critic_target = lambda *_: [torch.tensor([[0.0], [1.0]])]
    for value, is_least in ((0.8, True), (0.5, False)):
        level = torch.tensor(value, requires_grad=True)
        model.state_value = lambda *_: level.expand(2, 1)  # noqa: B023
        model.critic_loss(batch)[0].backward()
        assert (abs(level.grad) < 1e-6) == is_least


def test_the_actor_has_goals_of_its_own():
    goals = {"goal_selection_strategy": "actual", "n_sampled_goal": 10**6}
    model = filled(AdaptedEnv(make("Puck")), replay_buffer_kwargs=goals, policy_kwargs={"net_arch": []})
    for batch in (model._minibatches(1, 200)[0] for _ in range(2)):
        # The first few episodes have as many real goals, while future goals are all over the place.
        values, actors = (len(one.inputs[:, 2:4].unique(dim=0)) for one in (batch, batch.for_actor))
        assert values <= model.replay_buffer.store.n_episodes < actors / 4
