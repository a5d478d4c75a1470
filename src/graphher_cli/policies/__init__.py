"""SB3's policies behind an input pipeline. Each has MLPs, a CNN or graph networks, as its `network` says."""

import importlib
from typing import Any

# They are imported on demand, so that `options` can be read without torch.
_MODULES = dict.fromkeys(("TD3Policy", "SACPolicy", "TQCPolicy", "DQNPolicy"), "off_policy")
_MODULES |= {"ActorCriticPolicy": "on_policy", "PipelinePolicy": "base"}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
