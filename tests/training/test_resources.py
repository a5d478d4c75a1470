"""A run goes by the job's own memory, and takes a GPU by the arithmetic of its updates."""

from pathlib import Path

import pytest
import torch
from tiny_runs import tiny

from graphher_cli import resources
from graphher_cli.cli.main import exit_status
from graphher_cli.training import checks, device


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job/step\n", {"slurm/job/memory.max": "1000000", "slurm/job/step/memory.max": "max"}),
        ("0::/\n", {"memory.max": "1000000"}),
        ("5:cpu:/a\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "1000000", "cpu/a/memory.max": "5"}),
    ],
)
def test_memory_is_that_of_the_tightest_control_group(membership, files, monkeypatch):
    for name, text in {"self": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(resources, "MEMBERSHIP", Path("self"))
    monkeypatch.setattr(resources, "CGROUPS", Path())
    assert resources.memory_limit() == 1_000_000


@pytest.fixture
def multiply_adds(monkeypatch):
    def count(*overrides):
        counts = []
        monkeypatch.setattr(checks, "choose_device", lambda _, counted: counts.append(counted()) or "cpu")
        assert exit_status(["check", *overrides]) == 0
        return counts[0]

    return count


def test_an_updates_arithmetic_is_counted_for_all_networks(multiply_adds):
    """One pass takes 256² for each sample. DDPG makes two through the targets, three for the critic, and with a
    delay of two, half of five for the actor."""
    sizes = ("policy.net_arch=[256,256]", "algo.batch_size=100", "algo.policy_delay=2")
    assert multiply_adds(*tiny(), *sizes) == pytest.approx(7.5 * 256**2 * 100, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "is_worthy"),
    [
        (["env=pendulum", "policy.net_arch=[256,256]", "algo.batch_size=256"], False),
        ([*tiny("Sampled", "replay", "td3", "env.kwargs.observes=image"), "policy=cnn", "algo.batch_size=256"], True),
        (["env=spring_network", "env.kwargs.n_nodes=100", "algo.batch_size=256"], True),
    ],
)
def test_few_weights_can_still_be_worth_a_gpu(overrides, is_worthy, multiply_adds):
    assert (multiply_adds(*overrides) >= device.GPU_WORTHY) == is_worthy


@pytest.mark.skipif(torch.cuda.is_available(), reason="It needs a machine on which CUDA fails.")
def test_a_gpu_that_is_listed_but_cannot_compute_is_not_taken(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert device.choose_device("auto", lambda: 1e12) == "cpu"
    assert exit_status(["check", *tiny(), "device=cuda"]) == 2
    assert "Use device=cpu" in capsys.readouterr().err
