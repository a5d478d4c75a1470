"""The choices that shape a policy, with their bounds. Tab completion reads them, so this must not import torch."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field

from graphher_cli.errors import UsageError, suggest

Network = Literal["mlp", "cnn", "gnn"]
# The `network` that each of SB3's policy names stands for.
NETWORKS: dict[str, Network] = {"MlpPolicy": "mlp", "MultiInputPolicy": "mlp", "CnnPolicy": "cnn", "GnnPolicy": "gnn"}

LAYERS = ("message", "edge_sum", "gatv2", "gine", "sage", "deep_set", "keyed")
Pooling = Literal["mean", "sum", "max"]

# The upper bounds lie far above real use. They turn one zero too many into an error instead of a hang.
MAX_DEPTH = 1_024
Width = Annotated[int, Field(gt=0, le=16_384)]
Widths = Annotated[list[Width], Field(max_length=MAX_DEPTH)]
EnsembleSize = Annotated[int, Field(gt=0, le=1_000)]


def _with_keys(*keys: str) -> AfterValidator:
    def check(net_arch: Any) -> Any:
        if isinstance(net_arch, dict) and set(net_arch) != set(keys):
            raise ValueError(f"for this algorithm it must be a list, or have the keys {' and '.join(keys)}")
        return net_arch

    return AfterValidator(check)


OnPolicyWidths = Annotated[Widths | dict[str, Widths], _with_keys("pi", "vf")]
OffPolicyWidths = Annotated[Widths | dict[str, Widths], _with_keys("pi", "qf")]


@dataclass(frozen=True)
class GraphArchitecture:
    """The `policy.*` keys of a graph policy, which are also its `policy_kwargs`.

    :param layer: `message`, `edge_sum`, `gatv2`, `gine`, `sage`, `deep_set` or `keyed`; or a PyG layer, by `_target_`.
    :param layer_kwargs: further arguments of a PyG layer. In YAML they may stand beside its `_target_`.
    :param depth: the number of layers, and so of hops that a message travels.
    :param width: the number of features of each node.
    :param pooling: how the nodes are joined, for values and for an action of the whole graph.
    :param context: after each layer, nodes also see the maximum over their graph. Unset, it is on for choosing a node.
    :param layer_norm: put a LayerNorm after each layer of the critics.
    :param changing: for `layer=keyed`, the node columns that change within an episode. The others identify the node.
    """

    layer: str = "message"
    layer_kwargs: dict[str, Any] = field(default_factory=dict)
    depth: Annotated[int, Field(gt=0, le=MAX_DEPTH)] = 2
    width: Width = 64
    pooling: Pooling = "mean"
    context: bool = False
    layer_norm: bool = False
    changing: list[int] | None = None

    def __post_init__(self) -> None:
        if self.depth < 1 or self.width < 1:
            raise UsageError("policy.depth and policy.width must be 1 or more. For no edges, use layer=deep_set.")
        if self.pooling not in get_args(Pooling):
            raise UsageError(f"Unknown policy.pooling '{self.pooling}'. {suggest(self.pooling, get_args(Pooling))}")
