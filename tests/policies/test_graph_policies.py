import copy

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from torch_geometric.data import Batch as PygBatch
from torch_geometric.data import Data
from toy_graph_envs import adapted

from graphher_cli import algorithms
from graphher_cli.buffers import HindsightReplayBuffer
from graphher_cli.errors import UsageError
from graphher_cli.spaces.graphs import split
from graphher_cli.spaces.keys import COUNTS, EDGES, LINKS, MASK, NODES

HEADS = [
    *[("PPO", head) for head in ("signs", "values", "node", "sign", "value")],
    *[("A2C", "values"), ("DDPG", "values"), ("TD3", "value"), ("SAC", "values"), ("TQC", "value")],
    *[("DQN", "node"), ("DQN", "sign")],
]
LAYERS = ["message", "edge_sum", "gatv2", "gine", "sage", "deep_set", "torch_geometric.nn.TransformerConv"]


def build(name, head="values", n_envs=3, max_nodes=8, policy=None, env=None, **options):
    env = env or (lambda: adapted("Whispers", max_nodes, action=head))
    defaults = {"PPO": {"n_steps": 8, "batch_size": 4 * n_envs, "n_epochs": 2}, "A2C": {"n_steps": 4}}.get(
        name, {"learning_starts": 12, "batch_size": 6, "train_freq": 4}
    )
    policy = {"width": 16, "pipeline": {"normalise": {}}, **(policy or {})}
    envs = DummyVecEnv([env] * n_envs)
    return getattr(algorithms, name)(
        "GnnPolicy", envs, policy_kwargs=policy, seed=0, device="cpu", **defaults | options
    )


def one(observations, index):
    return {key: values[index] for key, values in observations.items()}


@pytest.mark.parametrize(("name", "head"), HEADS)
@pytest.mark.slow
def test_padding_never_changes_a_run_and_every_network_learns(name, head):
    options = {"exploration_noise": 0.1, "random_action_share": 0.3} if name == "DDPG" else {}
    initial = copy.deepcopy(build(name, head, **options).policy.state_dict())
    tight, loose = (build(name, head, max_nodes=limit, **options).learn(48) for limit in (6, 40))
    weights = tight.policy.state_dict()
    torch.testing.assert_close(weights, loose.policy.state_dict(), atol=0, rtol=0)
    first_layers = [key for key in weights if key.endswith("layers.0.edge.weight") and "target" not in key]
    assert len(first_layers) >= 2 - (name == "DQN")
    assert all(not torch.equal(initial[key], weights[key]) for key in first_layers)
    observations = loose.env.reset()  # padded beyond what `tight` has seen
    for deterministic in (True, False):
        assert tight.predict(observations, deterministic=deterministic)[0].shape[0] == 3


@pytest.mark.parametrize(("name", "n_envs", "per_node"), [("DDPG", 1, True), ("SAC", 2, False), ("TQC", 4, True)])
@pytest.mark.slow
def test_padding_never_changes_hindsight_on_graphs(name, n_envs, per_node):
    models = [
        build(
            name, n_envs=n_envs, env=lambda limit=limit: adapted("Tanks", limit, per_node=per_node), n_steps=2,
            policy={"pipeline": {"relative_goal": {}, "normalise": {}}}, replay_buffer_class=HindsightReplayBuffer,
        ).learn(20 * n_envs)
        for limit in (4, 30)
    ]  # fmt: skip
    assert models[0]._n_updates and models[0].replay_buffer.contract.facts.reward_batched
    torch.testing.assert_close(*(model.policy.state_dict() for model in models), atol=0, rtol=0)
    assert models[0].replay_buffer.store.nbytes == models[1].replay_buffer.store.nbytes


def test_goal_features_are_attached_to_nodes_after_relabelling():
    model = build(
        "DDPG", env=lambda: adapted("Tanks"), replay_buffer_class=HindsightReplayBuffer,
        policy={"pipeline": {"relative_goal": {}}},
    ).learn(48)  # fmt: skip
    (batch,) = model._minibatches(1, 100)
    achieved, desired, _, gap = batch.next_inputs.nodes.t()
    misses = (gap.abs() > 0.5).float().split(batch.next_inputs.structure.n_nodes.tolist())
    assert torch.equal(gap, desired - achieved) and (gap == 0).any()
    torch.testing.assert_close(batch.rewards[:, 0], -torch.stack([miss.mean() for miss in misses]))


@pytest.mark.parametrize("head", ["signs", "values", "node", "sign", "value"])
def test_a_graphs_log_probability_in_a_batch_is_its_own_and_ppos_first_ratio_is_one(head):
    model = build("PPO", head)
    model.train = lambda: None
    samples = model.learn(24).rollout_buffer.take(np.arange(24))
    values, log_probs, entropies = model.policy.evaluate_actions(samples.observations, samples.actions)
    torch.testing.assert_close(log_probs, samples.old_log_prob)
    sizes = samples.observations[COUNTS][:, 0].tolist() if model.policy.per_node else 1
    graphs = split(model.observation_space, samples.observations, 1)
    alone = [model.policy.evaluate_actions(*pair) for pair in zip(graphs, samples.actions.split(sizes), strict=True)]
    torch.testing.assert_close([torch.cat(part) for part in zip(*alone, strict=True)], [values, log_probs, entropies])
    assert log_probs.shape == entropies.shape == samples.advantages.shape == (24,)


def test_ppos_loss_matches_a_hand_calculation():
    model = build("PPO", n_epochs=1, batch_size=24, normalize_advantage=False, ent_coef=0.1)
    buffer = model.learn(24).rollout_buffer
    # With a ratio of 1 the surrogate is the mean advantage, and each real node adds a unit Gaussian's entropy.
    nodes = buffer.take(np.arange(24)).observations[COUNTS][:, 0].float().mean().item()
    entropy = nodes * 0.5 * np.log(2 * np.pi * np.e)
    expected = -buffer.advantages.mean() - 0.1 * entropy + 0.5 * np.square(buffer.returns - buffer.values).mean()
    assert model.logger.name_to_value["train/loss"] == pytest.approx(expected, rel=1e-4)


def test_time_limits_bootstrap_and_advantages_stop_at_episode_ends():
    model = build("PPO", "sign", n_envs=1, gamma=0.5, gae_lambda=1.0)
    torch.nn.init.zeros_(model.policy.critic.output.weight)
    torch.nn.init.constant_(model.policy.critic.output.bias, 100)
    buffer = model.learn(8).rollout_buffer
    rewards = buffer.rewards.reshape(2, 4)
    assert set(rewards[:, :3].ravel()) <= {0, 1} and set(rewards[:, 3]) <= {50, 51}
    assert np.allclose(buffer.returns[[0, 4], 0], rewards @ 0.5 ** np.arange(4))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_minibatches_are_identical_to_pygs_own_batching(name):
    model, seen = build(name, n_envs=2), []
    model.train = lambda *_, **__: None

    def note(*_):
        for index in range(2):
            graph = one(model._last_obs, index)
            n, m = graph[COUNTS]
            x, edges, links = (torch.tensor(v) for v in (graph[NODES][:n], graph[EDGES][:m], graph[LINKS][:m]))
            seen.append(Data(x=x, edge_index=links.long().t(), edge_attr=edges))
        return True

    model.learn(16, note)
    samples = next(model.rollout_buffer.get(10)) if name == "PPO" else model.replay_buffer.sample(10)
    found, by_first_value = samples.observations.pyg(), {graph.x[0].item(): graph for graph in seen}
    expected = PygBatch.from_data_list([by_first_value[found.x[start].item()] for start in found.ptr[:-1]])
    assert found.num_graphs == 10
    assert all(torch.equal(found[key], expected[key]) for key in ("x", "edge_index", "edge_attr", "batch", "ptr"))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.slow
def test_permuting_nodes_permutes_their_actions_and_keeps_the_value(layer):
    model = build("SAC", policy={"layer": layer, "context": True, "layer_norm": True}).learn(24)
    graph = one(model.env.reset(), 0)
    n, m = graph[COUNTS]
    order = np.roll(np.arange(n)[::-1], 2)
    shuffled = copy.deepcopy(graph)
    shuffled[NODES][:n], shuffled[LINKS][:m] = graph[NODES][order], np.argsort(order)[graph[LINKS][:m]]
    actions = [model.predict(g, deterministic=True)[0][:n] for g in (graph, shuffled)]
    assert np.allclose(actions[0][order], actions[1], atol=1e-5) and np.ptp(actions[0]) > 1e-4
    inputs = [model.policy.inputs({key: v[None] for key, v in g.items()}, None) for g in (graph, shuffled)]
    torch.testing.assert_close(*(model.critic(i, torch.tensor(a)) for i, a in zip(inputs, actions, strict=True)))


@pytest.mark.parametrize("layer", LAYERS)
def test_messages_run_from_source_to_target_and_carry_edge_features(layer):
    model = build("DDPG", policy={"layer": layer, "depth": 1})
    graph = one(model.env.reset(), 0)
    graph[COUNTS][:], graph[LINKS][:2] = (3, 2), [[0, 1], [2, 1]]

    def moved(key):
        changed = copy.deepcopy(graph)
        changed[key][0] += 1
        return (np.abs(model.predict(changed)[0] - model.predict(graph)[0])[:3, 0] > 1e-7).tolist()

    assert moved(NODES) == [True, layer not in ("deep_set", "edge_sum"), False]
    assert moved(EDGES) == [False, layer not in ("deep_set", "sage"), False]


@pytest.mark.parametrize("pooling", ["mean", "sum", "max"])
@pytest.mark.parametrize("layer", ["message", "edge_sum", "gatv2", "gine"])
def test_graphs_without_edges_or_nodes_keep_their_place_in_a_batch(layer, pooling):
    model = build("PPO", "value", policy={"layer": layer, "pooling": pooling})
    observations = model.env.reset()
    observations[COUNTS][0, 1], observations[COUNTS][2] = 0, 0
    alone = [model.predict(one(observations, index), deterministic=True)[0] for index in range(3)]
    assert np.allclose(model.predict(observations, deterministic=True)[0], alone, atol=1e-6)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_only_real_unmasked_nodes_are_chosen(name):
    model = build(name, "node").learn(24)
    observations = model.env.reset()
    observations[MASK][:] = 1  # padding too
    observations[MASK][:, :2] = 0
    chosen = np.array([model.predict(observations, deterministic=False)[0] for _ in range(30)])
    assert (chosen >= 2).all() and (chosen < observations[COUNTS][:, 0]).all()


def test_statistics_and_sacs_target_entropy_count_real_nodes_only():
    model = build("SAC", env=lambda: adapted("Tanks", 100)).learn(48)
    assert model.target_entropy == -1
    assert 3 < model.policy.pipeline["normalise"].moments["of:graph/nodes"].mean.item() < 7


def test_a_layers_dropout_is_on_in_updates_only():
    model, modes = build("DDPG", policy={"layer": "gatv2", "layer_kwargs": {"dropout": 0.5}}), []
    model.critic.q_networks[0].register_forward_hook(lambda network, *_: modes.append(network.training))
    observations = model.learn(24).env.reset()
    assert modes and all(modes)
    assert np.array_equal(model.predict(observations)[0], model.predict(observations)[0])


@pytest.mark.parametrize("name", ["PPO", "TQC"])
def test_graph_models_save_and_load_as_sb3s_do(name):
    model = build(name).learn(24)
    model.save("model")
    loaded, observations = type(model).load("model", model.env), model.env.reset()
    assert np.array_equal(*(m.predict(observations, deterministic=True)[0] for m in (model, loaded)))
    assert loaded.learn(24)._n_updates > model._n_updates


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DDPG", {"head": "signs"}, "discrete action per node needs algo=ppo"),
        ("SAC", {"use_sde": True}, "gSDE works with policy=mlp only"),
        ("PPO", {"policy": {"layer": "gat2"}}, "Did you mean 'gatv2'"),
        ("PPO", {"policy": {"layer": "sage", "layer_kwargs": {"aggr": "none"}}}, "Cannot build policy.layer=sage"),
        ("PPO", {"policy": {"pooling": "avg"}}, "Unknown policy.pooling"),
        ("PPO", {"policy": {"depth": 0}}, "1 or more"),
    ],
)
def test_what_graph_policies_cannot_do_is_refused_by_name(name, options, message):
    with pytest.raises(UsageError, match=message):
        build(name, **options)
