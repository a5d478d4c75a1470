"""Training on a pretended accelerator, which finds tensors on the wrong device without a GPU.

The arithmetic stays on the CPU, so this says nothing about CUDA's kernels or speed.
"""

import pytest
import torch
from tiny_runs import info, resume, tiny, trained
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphher_cli.spaces.graphs import Structure
from graphher_cli.spaces.keys import COUNTS, LINKS
from graphher_cli.training import checks

AWAY = torch.device("mps")
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def is_away(tensor):
    return getattr(tensor.untyped_storage(), "away", False)


def send_away(tensor):
    tensor.untyped_storage().away = True
    return tensor


def names_away(value):
    return isinstance(value, str | torch.device) and str(value) == AWAY.type


class PretendedDevice(TorchFunctionMode):
    """Marks the storage of tensors that go to `AWAY`, and applies a real device's rules to them."""

    calls_away = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        values = tree_leaves(args[:1] if name == "__deepcopy__" else (args, kwargs))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        away = any(map(is_away, tensors))
        if name in ("device", "_parse_to") or not (away or any(map(names_away, values))):
            return function(*args, **kwargs)
        self.calls_away += 1
        if name == "__get__" and function.__self__ is torch.Tensor.device:
            return AWAY
        if name == "numpy" and kwargs.get("force"):  # This copies the tensor to the host first.
            return function(*args, **kwargs).copy()
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device was read as an array.")
        home = name == "cpu" or any(isinstance(v, str | torch.device) and str(v) == "cpu" for v in values)
        if home or any(map(names_away, values)):
            args, kwargs = tree_map_only(names_away, lambda _: "cpu", (args, kwargs))
            result = function(*args, **kwargs)
            if tensors and is_away(tensors[0]) == home:
                result = result.clone()
            return result if home else send_away(result)
        if name in ("__getitem__", "__setitem__") and is_away(args[0]):
            tensors = [t for t in tensors if t.is_floating_point()]  # indices may be on the host
        if name not in MAY_MIX and any(tensor.dim() and not is_away(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} got tensors on two devices.")
        result = function(*args, **kwargs)
        return result if name == "copy_" else tree_map_only(torch.Tensor, send_away, result)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(checks, "choose_device", lambda *_: AWAY.type)
    with PretendedDevice() as mode:
        yield mode


def test_the_pretence_has_a_real_devices_rules(device):
    there = torch.ones(2).to(AWAY) * 2
    assert (there.device, there.cpu().numpy().tolist()) == (AWAY, [2, 2])
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="array"):
        there.numpy()


SHORT = ("total_steps=60", "eval.episodes=1", "algo.learning_starts=50", "algo.gradient_steps=2", "algo.batch_size=8")
BY_KIND = (
    "+pipeline.input.normalise_by_kind={indices: [0, 1, 2], keys: [root], before: normalise}",
    "policy.layer=keyed",
    "policy.changing=[0,1,2]",
)
CASES = {
    **{f"her-{algo}": tiny("Point", "her", algo) for algo in ("ddpg", "td3", "sac", "tqc", "dqn")},
    **{f"rollout-{algo}": tiny("Point", "rollout", algo) for algo in ("ppo", "a2c")},
    **{f"graph-her-{algo}": tiny("Springs", "her", algo) for algo in ("td3", "sac", "tqc")},
    "graph-ppo": tiny("Springs", "graph", "ppo", "policy.layer=gatv2"),
    "node-dqn": ["env=graph_route", "buffer=replay", *SHORT],
    "node-ppo": ["env=graph_route", "buffer=graph", "total_steps=8", "n_envs=1", "algo.n_steps=8", "algo.batch_size=8"],
    "walkers-ppo": ["env=walkers", "n_envs=3", "algo.n_steps=10", "algo.batch_size=30", "env.max_episode_steps=20"],
    "walkers-sac": ["env=walkers", "buffer=replay", "algo=sac", "env.max_episode_steps=20", *BY_KIND, *SHORT],
    "push": ["env=fetch_push", *SHORT],
    "push-gnn": ["env=fetch_push", "policy=gnn", *SHORT],
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_run_trains_evaluates_and_resumes_on_another_device(case, device):
    run = trained("run", CASES[case], "total_steps=60", "eval.episodes=1")
    assert resume(run, "total_steps=100") == 0
    assert info(run)["steps"] >= 100
    assert device.calls_away > 1000


def test_a_batchs_structure_is_the_same_on_the_device_as_on_the_host(device):
    batch = {
        COUNTS: torch.tensor([[2, 1], [0, 0], [1, 0], [3, 2]], dtype=torch.int32),
        LINKS: torch.tensor([[0, 1], [2, 0], [1, 2]], dtype=torch.int32),
    }
    expected = [[[0, 5, 4], [1, 3, 5]], [0, 0, 2, 3, 3, 3], [2, 0, 1, 3]]
    away = Structure.of({key: value.to(AWAY) for key, value in batch.items()})
    assert all(map(is_away, away))
    assert [part.cpu().tolist() for part in away] == [part.tolist() for part in Structure.of(batch)] == expected
