"""The policies under their former names, until the algorithms name the new ones."""

from typing import Any

from graphher_cli.policies import off_policy, on_policy


def _named(name: str) -> Any:
    network, base = name[:3].lower(), getattr(on_policy if "Critic" in name else off_policy, name[3:])

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **{"network": network, **kwargs})

    return type(name, (base,), {"__init__": __init__, "__module__": __name__})


Encoded = off_policy.Encoded
globals().update(
    {
        name: _named(name)
        for kind in ("TD3", "SAC", "TQC", "DQN", "ActorCritic")
        for name in (f"{prefix}{kind}Policy" for prefix in ("Mlp", "Cnn", "Gnn"))
    }
)
