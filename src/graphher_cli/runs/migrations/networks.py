"""Migrations of policies, pipelines and env interfaces."""

from typing import Any

from graphher_cli.runs.migrations import RENAMED, Stored, upgrades

RENAMED |= {
    "pipelines.body_graph": "pipelines.graphs",
    "pipelines.entity_graph": "pipelines.graphs",
    "pipelines.images": "pipelines.learner",
    "pipelines.layout_graph": None,
    "pipelines.object_graph": "pipelines.object_rows",
    "pipelines.recentre": "pipelines.observations",
    "policies.adam": "policies.base",
    "policies.cnn:Encoded": "policies.off_policy:Encoded",
    "policies.graph_architecture": "policies.options",
    "policies.graph_network:GraphReader": "policies.readers:GraphReader",
    "policies.masking": "policies.off_policy",
    "policies.cnn:CnnActorCriticPolicy": "policies.on_policy:ActorCriticPolicy",
    "policies.gnn_on_policy:GnnActorCriticPolicy": "policies.on_policy:ActorCriticPolicy",
    "policies.mlp:MlpActorCriticPolicy": "policies.on_policy:ActorCriticPolicy",
} | {
    f"policies.{network}:{network.title()}{algorithm}Policy": f"policies.off_policy:{algorithm}Policy"
    for network in ("mlp", "cnn", "gnn")
    for algorithm in ("TD3", "SAC", "TQC", "DQN")
}


def _keep_first_encoder(options: Stored) -> None:
    """The default encoder of format 1 took pictures as they were, and left out rows that filled no patch."""
    extractor = options.get("features_extractor_class") or "ImageEncoder"
    if getattr(extractor, "__name__", extractor).rpartition(".")[2] == "ImageEncoder":
        given = options.get("features_extractor_kwargs") or {}
        options["features_extractor_kwargs"] = {"standardise": False, "pad": False} | given


@upgrades("config", to=2)
def _keep_encoder(config: Stored) -> None:
    policy = config.get("policy")
    if isinstance(policy, dict) and policy.get("name") == "cnn":
        _keep_first_encoder(policy)


@upgrades("model", to=2)
def _complete_interface(model: Stored) -> None:
    if model["policy"] == "cnn":
        _keep_first_encoder(model["options"])
    interface = model["interface"] = {"mask_actions": False, "for_cnn": False} | model["interface"]
    _add_choice_dtypes([interface["observation_space"], interface["action_space"]])


def _add_choice_dtypes(described: Any) -> None:
    if isinstance(described, dict) and described.get("type") in ("Discrete", "MultiDiscrete"):
        described.setdefault("dtype", "int64")
    elif isinstance(described, dict | list):
        for part in described.values() if isinstance(described, dict) else described:
            _add_choice_dtypes(part)


@upgrades("zip", to=2)
def _name_the_network(parts: Stored) -> None:
    """Format 1 had a policy class for each network, and ignored arguments that are refused now."""
    data, weights = parts["data"], parts["params"]["policy"]
    options = data["policy_kwargs"]
    has_encoder = any(name.startswith("encoder.") or "features_extractor.towers." in name for name in weights)
    if {"actor.output.weight", "actor.network.output.weight", "q_net.network.output.weight"} & set(weights):
        options["network"] = "gnn"
        for name in ("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs"):
            options.pop(name, None)
        options.pop("share_features_extractor", None)
    elif has_encoder or parts["described"]["policy_class"].get("__module__", "").endswith(".policies.cnn"):
        options["network"] = "cnn"
        _keep_first_encoder(options)
    if options.get("network") != "cnn":
        options.pop("normalize_images", None)
    if "gae_lambda" in data and data.pop("skips_features_extractor", True) and "features_extractor_class" in options:
        _drop_unused_extractor(options, parts["params"])


def _drop_unused_extractor(options: Stored, params: Stored) -> None:
    """PPO and A2C of the first release built a features extractor, and never called it."""
    del options["features_extractor_class"]
    options.pop("features_extractor_kwargs", None)
    weights = params["policy"] = {name: w for name, w in params["policy"].items() if "features_extractor." not in name}
    # The optimiser lists `log_std`, then the extractor's parameters, and then the layers'.
    first, layers = int("log_std" in weights), sum(name != "log_std" and "pipeline." not in name for name in weights)
    (group,) = params["policy.optimizer"]["param_groups"]
    group["params"] = group["params"][:first] + group["params"][-layers:]


@upgrades("policy", to=2)
def _add_reader(state: Stored) -> None:
    from torch import nn

    from graphher_cli.policies.gnn import GraphBuilder
    from graphher_cli.policies.image_encoder import ImageEncoder
    from graphher_cli.policies.on_policy import Choices
    from graphher_cli.policies.readers import READERS

    network = state["network"] = "gnn" if "architecture" in state else "cnn" if "extractor_space" in state else "mlp"
    reader = READERS[network](state["input_space"])
    graphs = GraphBuilder(reader, state.pop("architecture"), state["action_space"]) if network == "gnn" else None
    state |= {"reader": reader, "graphs": graphs}
    if graphs and "action_dist" in state and not state["continuous"]:
        state["action_dist"] = Choices(graphs.action_width)
    for child in filter(None, state["_modules"].values()):
        for encoder in [module for module in child.modules() if isinstance(module, ImageEncoder)]:
            encoder.scalers = nn.ModuleList(nn.Identity() for _ in encoder.towers)


@upgrades("pipeline", to=2)
def _describe_pieces(state: Stored) -> None:
    """Format 1 pickled each piece with its insides."""
    from graphher_cli.pipelines.pipeline import is_built_in

    pieces, spaces = state["_pieces"], state["_spaces"]
    state["pieces"] = {
        piece.name: (type(piece), piece.arguments, _saved_buffers(piece)) if is_built_in(piece) else piece
        for piece in pieces
    }
    state["spaces"] = (spaces[0], spaces[-1]) if spaces else None
    state["for_cnn"] = any(piece.for_cnn for piece in pieces)
    state.setdefault("name", "")


def _saved_buffers(module: Any, prefix: str = "") -> Stored:
    """A module's `state_dict`, even if some of its parts are a `Remnant`."""
    insides = vars(module)
    unsaved = insides["_non_persistent_buffers_set"]
    buffers = {prefix + name: value for name, value in insides["_buffers"].items() if name not in unsaved}
    for name, child in insides["_modules"].items():
        buffers |= _saved_buffers(child, f"{prefix}{name}.")
    return buffers


@upgrades("interface", to=2)
def _keep_only_arguments(state: Stored) -> None:
    from graphher_cli.spaces.graphs import has_action_mask

    old, encoded = dict(state), state["codec"].space
    state.clear()
    state |= {name: old[name] for name in ("action", "env_pipeline", "action_pipeline")}
    state |= {name: old[f"env_{name}"] for name in ("observation_space", "action_space")}
    state |= {"mask_actions": has_action_mask(encoded), "for_cnn": old.get("for_cnn", False)}
    if "graph.links" in encoded.spaces:
        state |= {"max_nodes": encoded["graph.nodes"].shape[0], "max_edges": encoded["graph.links"].shape[0]}
