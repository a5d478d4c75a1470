"""Goal-conditioned and graph reinforcement learning on Stable-Baselines3.

Importing this loads nothing heavy, so that `graphher --help` is instant.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from graphher_cli.runs import migrations

if TYPE_CHECKING:
    from graphher_cli.agent.agent import Agent

__all__ = ["load", "train"]

migrations.install()


def train(overrides: Sequence[str] = ()) -> Path:
    """Trains one run, as `graphher train` does with these arguments, and returns its folder."""
    from graphher_cli.cli.train import train_one

    return train_one(list(overrides)).path


def load(run: str | os.PathLike[str], model: str = "best", trust_code: bool = False) -> Agent:
    """A run's "best" or "latest" policy. It builds no env and no buffer.

    Pieces and layers that the run names by `_target_` are imported only with `trust_code=True`.
    """
    from graphher_cli.agent.agent import load as load_agent

    return load_agent(run, model, trust_code)
