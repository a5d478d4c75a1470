"""All code for what earlier releases stored: run folders, SB3 zips and pickles.

Whatever is stored carries its own format, and `upgrade` brings it up to date as it is read. So a run folder may hold
files of several formats. The package imports this module first, so a migration imports heavy things only when it runs.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from graphher_cli.errors import UsageError
from graphher_cli.runs import FORMAT_VERSION

Stored = dict[str, Any]
Migration = Callable[[Stored], None]
PACKAGE = "graphher_cli."

_MIGRATIONS: dict[tuple[str, int], list[Migration]] = {}


def upgrades(kind: str, *, to: int) -> Callable[[Migration], Migration]:
    """Registers a function that changes stored data of a kind, in place, from the format before `to`."""

    def register(migration: Migration) -> Migration:
        _MIGRATIONS.setdefault((kind, to), []).append(migration)
        return migration

    return register


def stamped(data: Stored) -> Stored:
    """`data` with the mark of today's format, ready to be stored."""
    return data | {"format_version": FORMAT_VERSION}


def upgrade(kind: str, stored: Stored) -> Stored:
    """Takes the mark off `stored`, and brings it up to today's format in place. Format 1 had no mark."""
    version = stored.pop("format_version", 1)
    if version > FORMAT_VERSION:
        raise UsageError(
            f"This {kind} has format {version}, and this graphher reads up to {FORMAT_VERSION}. Upgrade graphher."
        )
    for to in range(version + 1, FORMAT_VERSION + 1):
        for migration in _MIGRATIONS.get((kind, to), ()):
            # Users edit configs, so one may lack a section or hold nonsense. Checking the settings then names that.
            with contextlib.suppress(*(KeyError, TypeError, AttributeError) if kind == "config" else ()):
                migration(stored)
    return stored


def upgrade_with_config(kind: str, stored: Stored, run_config: Callable[[], Stored]) -> Stored:
    """`upgrade` for checkpoints and demonstrations, whose migrations find an upgraded config under "config"."""
    version = stored.get("format_version", 1)
    if version < FORMAT_VERSION:
        own = stored.get("config")
        stored["config"] = upgrade("config", own | {"format_version": version}) if own else run_config()
        if stored.get("best_model"):
            stored["best_model"] = stamped(upgrade("model", stored["best_model"]))
    return upgrade(kind, stored)


def upgraded_zip(path: Any, custom_objects: Stored | None = None) -> Any:
    """An SB3 zip of one of our algorithms in today's format: `path` itself, or a converted copy in memory."""
    from stable_baselines3.common import save_util

    file = save_util.open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            described = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError):
        return path  # SB3 says what is wrong with it.
    finally:
        if file is not path:
            file.close()
    if (version := described.get("format_version", 1)) == FORMAT_VERSION:
        return path
    data, params, variables = save_util.load_from_zip_file(path, custom_objects=custom_objects, device="cpu")
    parts = {"format_version": version, "data": data, "params": params, "variables": variables, "described": described}
    upgrade("zip", parts)
    save_util.save_to_zip_file(copy := io.BytesIO(), stamped(parts["data"]), parts["params"], parts["variables"])
    return copy


# Where to find what old pickles name, as `module` or `module:name` within the package. A name's line overrules its
# module's. None stands for a class that is gone, whose objects are read as a `Remnant`.
RENAMED: dict[str, str | None] = {
    "algorithms.a2c": "algorithms.on_policy",
    "algorithms.ddpg": "algorithms.td3",
    "algorithms.ppo": "algorithms.on_policy",
    "algorithms.tqc": "algorithms.sac",
    "buffers.frames": "buffers.table",
    "buffers.goal_selection": "goals.selection",
    "buffers.relay:Relay": "goals.relay:Relay",
    "buffers.relay:RelayReplayBuffer": "buffers:HindsightReplayBuffer",
    "envs.body_layout": "scenes.body_layout",
    "envs.contract": "goals.contract",
    "envs.goal_leaks": "goals.leaks",
    "envs.graph_layout": "scenes.graph_layout",
    "goals.leaks": None,
    "goals.objects": "goals.rewards",
    "goals.selection": "buffers.samplers",
    "pipelines.body_graph": "pipelines.graphs",
    "pipelines.entity_graph": "pipelines.graphs",
    "pipelines.images": "pipelines.learner",
    "pipelines.layout_graph": None,
    "pipelines.object_graph": "pipelines.objects",
    "pipelines.object_rows": "pipelines.objects",
    "pipelines.recentre": "pipelines.observations",
    "policies.adam": "policies.base",
    "policies.cnn:CnnActorCriticPolicy": "policies.on_policy:ActorCriticPolicy",
    "policies.cnn:Encoded": "policies.off_policy:Encoded",
    "policies.gnn_on_policy:GnnActorCriticPolicy": "policies.on_policy:ActorCriticPolicy",
    "policies.graph_architecture": "policies.options",
    "policies.graph_network:GraphReader": "policies.readers:GraphReader",
    "policies.masking": "policies.off_policy",
    "policies.mlp:MlpActorCriticPolicy": "policies.on_policy:ActorCriticPolicy",
    "spaces.casting": "spaces.values",
    "spaces.images": "spaces.features",
    "spaces.record_layout": "spaces.values",
    "training.agent": "agent.agent",
} | {
    f"policies.{network}:{network.title()}{algorithm}Policy": f"policies.off_policy:{algorithm}Policy"
    for network in ("mlp", "cnn", "gnn")
    for algorithm in ("TD3", "SAC", "TQC", "DQN")
}


class Remnant:
    """A pickled object whose class is gone. It keeps its state, for the migration of the object that holds it."""

    def __init__(self, *args: Any) -> None:
        self.args = args


def _renamed(module: str, name: str) -> Any:
    old = module.removeprefix(PACKAGE)
    target = RENAMED.get(f"{old}:{name}", RENAMED.get(old, ""))
    if target == "" or name.startswith("__"):
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    if target is None:
        return type(name, (Remnant,), {})
    new_module, _, new_name = target.partition(":")
    return getattr(importlib.import_module(PACKAGE + new_module), new_name or name)


class _RenamingImporter(SourceFileLoader):
    """Gives each module in `RENAMED` its old names. Pickle looks for them by `import`, and SB3 offers no other hook."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(PACKAGE):
            return None
        modules = {PACKAGE + old.partition(":")[0] for old in RENAMED}
        found = PathFinder.find_spec(name, path)
        is_lost_package = found is None and any(module.startswith(f"{name}.") for module in modules)
        if name not in modules and not is_lost_package:
            return None
        spec = found or ModuleSpec(name, None, is_package=is_lost_package)
        spec.loader = cls(name, spec.origin or "")
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module).setdefault("__getattr__", partial(_renamed, self.name))


def install() -> None:
    """Lets pickle find the names in `RENAMED`."""
    sys.meta_path.insert(0, _RenamingImporter)


# The config and run.json


@upgrades("info", to=2)
def _complete_info(info: Stored) -> None:
    """A run that does not list its action pieces began before wide actions were rescaled."""
    info.setdefault("action_pipeline", [])
    chose_scene = ("scene=", "scene.", "experiment=plain_her")
    words = [word.lstrip("+") for word in info.get("command", ())]
    info["scene_auto"] = "scene=auto" in words or not any(word.startswith(chose_scene) for word in words)


@upgrades("info", to=2)
def _keep_exported_inputs(info: Stored) -> None:
    """Under `env.goal`, an exported file took the goals as inputs, and programs feed it so."""
    info["exports_bare"] = False


@upgrades("config", to=2)
def _drop_idle_cores(config: Stored) -> None:
    config.get("eval", {}).pop("idle_cores", None)


@upgrades("config", to=2)
def _repeat_no_action(config: Stored) -> None:
    config["env"].setdefault("action_repeat", 1)


@upgrades("config", to=2)
def _keep_goal_reward(config: Stored) -> None:
    config["env"]["goal"].setdefault("reward", "tolerance")


# The trainer's state


@upgrades("info", to=2)
def _add_any_step_success(info: Stored) -> None:
    for name in ("last_eval", "best_eval"):
        if info.get(name):
            info[name].setdefault("success_any_step", None)


@upgrades("checkpoint", to=2)
def _split_trainer_state(checkpoint: Stored) -> None:
    marks, log = checkpoint.pop("marks"), checkpoint.pop("journal")
    checkpoint |= {name: marks[name] for name in ("train_seconds", "stopped_early", "last_eval", "best_eval")}
    checkpoint["checkpoint_seconds"] = marks.get("checkpoint_seconds", 0.0)
    checkpoint["config"]["total_steps"] = marks["total_steps"]
    _add_any_step_success(checkpoint)
    checkpoint["log"] = {"step": marks["logged_step"], "success_key": None, "info_sums": {}} | log
    if not log.get("success_key"):  # The checksums then left out the columns of success, if there were any.
        checkpoint["log"]["checksums"] = [None, None]
    checkpoint |= {"curriculum": checkpoint.get("curriculum"), "callbacks": []}
    checkpoint["model"] = {"noise": [], "recent_episodes": [], "recent_successes": []} | checkpoint["model"]
    envs = checkpoint["envs"]
    each = zip(envs["episodes"], envs.pop("actions"), envs.pop("returns"), strict=True)
    envs["episodes"] = [{"number": n, "actions": actions, "total_return": total} for n, actions, total in each]


@upgrades("checkpoint", to=2)
def _add_symmetries(checkpoint: Stored) -> None:
    checkpoint["symmetries"] = {"step": checkpoint["envs"]["steps"], "removed": []}


# Policies, pipelines and env interfaces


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


# Buffers, the goal contract and the focus


# The focus once put these into the observation. It now gives them in the info, under the names on the right.
_FOCUS_SIGNALS = {
    "focus_moved": "graphher.task_changed",
    "disturbance": "graphher.step_cost",
    "clinging": "graphher.goal_cost",
}


def _without_signals(leaves: Any) -> Any:
    """Takes the focus's signals out of a dict by key, in place."""
    if isinstance(leaves, dict) and "focus_moved" in leaves:
        for key in _FOCUS_SIGNALS:
            del leaves[key]
    return leaves


# Stands in for a signal that a network read. It is as good as 0, which the signals always were in evaluation.
_ZERO = {"key": "achieved_goal", "indices": [0], "scale": 1e30}


def _stop_dropping_signals(arguments: Any) -> bool:
    """A scene's `select` piece dropped the signals, and would now miss them. Returns whether this is such a piece."""
    if not (isinstance(arguments, dict) and set(arguments.get("drop") or ()) >= set(_FOCUS_SIGNALS)):
        return False
    arguments["drop"] = [key for key in arguments["drop"] if key not in _FOCUS_SIGNALS]
    return True


def _inputs_without_signals(spec: Stored | None) -> Stored:
    """The input pipeline behind a focus."""
    if any(map(_stop_dropping_signals, (spec or {}).values())):
        return spec or {}
    return {key: {"piece": "close_up", **_ZERO} for key in _FOCUS_SIGNALS} | (spec or {})


def _has_focus(spec: Stored | None) -> bool:
    return any(isinstance(one, dict) and one.get("piece", name) == "focus" for name, one in (spec or {}).items())


@upgrades("config", to=2)
def _focus_leaves_a_config(config: Stored) -> None:
    pipelines = config["pipeline"]
    if not _has_focus(pipelines.get("env")):
        return
    if config.get("scene"):  # A copy of a newer config may come this way, and has no signals to drop.
        for arguments in pipelines["input"].values():
            _stop_dropping_signals(arguments)
    else:
        pipelines["input"] = _inputs_without_signals(pipelines.get("input"))
    if (relay := config["buffer"].get("relay")) and relay.get("grip_action") is not None:
        relay.setdefault("release", True)


@upgrades("model", to=2)
def _focus_leaves_a_model(model: Stored) -> None:
    if _has_focus(model["interface"]["env_pipeline"]):
        model["input_pipeline"] = _inputs_without_signals(model["input_pipeline"])


@upgrades("pipeline", to=2)
def _focus_leaves_a_pipeline(state: Stored) -> None:
    """It runs after the pieces have become (class, arguments, state)."""
    from graphher_cli.pipelines import CloseUp
    from graphher_cli.spaces.features import dict_space

    if not state["spaces"] or "focus_moved" not in (leaves := dict(state["spaces"][0].spaces)):
        return
    state["spaces"] = (dict_space(_without_signals(leaves)), state["spaces"][1])
    is_input = "reward" not in leaves
    if is_input and not any(_stop_dropping_signals(one[1]) for one in state["pieces"].values() if type(one) is tuple):
        state["pieces"] = {key: (CloseUp, dict(_ZERO), {}) for key in _FOCUS_SIGNALS} | state["pieces"]


def _releasing(relay: Any) -> Any:
    """A relay with a grip once left placed objects alone whenever it saw the focus's signals."""
    from dataclasses import replace

    return relay and replace(relay, release=relay.grip_action is not None)


@upgrades("zip", to=2)
def _focus_leaves_a_zip(stored: Stored) -> None:
    data = stored["data"]
    if "focus_moved" in (leaves := getattr(data["observation_space"], "spaces", {})):
        for holder in (leaves, data.get("_last_obs"), data.get("_last_original_obs")):
            _without_signals(holder)
        if isinstance(inputs := data["policy_kwargs"].get("pipeline"), dict | None):
            data["policy_kwargs"]["pipeline"] = _inputs_without_signals(inputs)
        if relay := (data.get("replay_buffer_kwargs") or {}).get("relay"):
            data["replay_buffer_kwargs"]["relay"] = _releasing(relay)


def _upgrade_facts(facts: Stored | None) -> None:
    """Steps that went on at their goal were once not counted among the misses."""
    if facts and facts["went_on_at_goal"] and not facts.setdefault("went_on_after_success", True):
        facts["miss_gap"] = facts["miss_distance"] = 0.0


def _upgrade_store(store: Stored, gives_credit: bool, images: dict[str, Any]) -> None:
    """Lays the rows out anew, if they hold the focus's signals or the pixels of `images`, or lack the goal's cost."""
    import numpy as np

    from graphher_cli.buffers.table import FrameStore
    from graphher_cli.spaces.features import frame_shape

    for ring in store["table"]:
        if "parts" in ring:
            ring.setdefault("size", sum(map(len, ring["parts"])) + 1)
    ring = store["table"][0]
    if not (gives_credit or images or "focus_moved" in ring["parts"][0].dtype.names):
        return
    rows = np.concatenate(ring["parts"])
    columns = {key: rows[key] for key in rows.dtype.names or ()}
    if gives_credit:  # The cost was stored with the observation after its step.
        costs = np.roll(rows["clinging"][:, 0], -1) if "clinging" in columns else np.zeros(len(rows), np.float32)
        columns["step.goal_cost"] = costs
    frames = {frame_shape(leaf): FrameStore(frame_shape(leaf)) for leaf in images.values()}
    numbers: dict[str, list[list[int]]] = {key: [] for key in images}
    for row in rows if images else ():
        for key, leaf in images.items():
            numbers[key].append(frames[frame_shape(leaf)].add(row[key].reshape(-1, *frame_shape(leaf)), {}))
    for key, leaf in images.items():
        count = int(np.prod(leaf.shape) // np.prod(frame_shape(leaf)))
        columns[key] = np.array(numbers[key], np.int64).reshape(len(rows), count)
    store["table"] += [frame_store.get_state() for frame_store in frames.values()]
    keys = sorted(_without_signals(columns), key=lambda key: (key != "graph.first_rows", key))
    ring["parts"] = [np.zeros(len(rows), [(key, columns[key].dtype, columns[key].shape[1:]) for key in keys])]
    for key in keys:
        ring["parts"][0][key] = columns[key]


def _upgrade_buffer_state(state: Stored, gives_credit: bool, leaves: dict[str, Any]) -> None:
    """`leaves` are the spaces of the observation. The first release kept their pixels in the rows."""
    from graphher_cli.spaces.features import is_image

    fields = state["store"]["table"][0]["parts"][0].dtype.fields
    images = {
        key: leaf
        for key, leaf in sorted(leaves.items())
        if is_image(leaf) and key in fields and fields[key][0].base == "u1"
    }
    _upgrade_store(state["store"], gives_credit, images)
    _upgrade_facts(state.get("contract"))
    for _, rows, infos in state["open"]:
        for row, info in zip(rows[1:], infos, strict=True):
            info |= {new: row[old].item() for old, new in _FOCUS_SIGNALS.items() if "focus_moved" in row}
        for row in rows:
            _without_signals(row)


def _gives_credit(config: Stored) -> bool:
    return bool((config["buffer"].get("objects") or {}).get("credit_within"))


@upgrades("checkpoint", to=2)
def _upgrade_checkpointed_buffer(checkpoint: Stored) -> None:
    import numpy as np
    from gymnasium import spaces

    from graphher_cli.spaces.codec import ObservationCodec
    from graphher_cli.spaces.serialise import space_from_json

    _without_signals(checkpoint["envs"]["observations"])
    if (state := checkpoint["model"]["buffer"]) is None:
        return
    ring = state["store"]["table"][0]
    leaves: Any = {}
    if checkpoint.get("best_model"):
        leaves = ObservationCodec(space_from_json(checkpoint["best_model"]["interface"]["observation_space"])).space
    elif "size" not in ring:  # Nothing else says which bytes are pixels.
        leaves = {
            key: spaces.Box(0, 255, kind.shape, np.uint8) for key, (kind, _) in ring["parts"][0].dtype.fields.items()
        }
    _upgrade_buffer_state(state, _gives_credit(checkpoint["config"]), dict(leaves.items()))


@upgrades("demonstrations", to=2)
def _upgrade_demonstrated_rows(demonstrations: Stored) -> None:
    _upgrade_store(demonstrations["store"], _gives_credit(demonstrations["config"]), {})
    _upgrade_facts(demonstrations["facts"])


@upgrades("buffer", to=2)
def _buffer_as_plain_state(pickled: Stored) -> None:
    """A buffer was pickled with all the objects that it held."""
    from graphher_cli.buffers import Objects

    options = dict(pickled)
    store = options.pop("store")
    held = slice(store._head, store._tail + 1)
    table = [
        {key: value for key, value in vars(ring).items() if key in ("start", "parts", "size")}
        for ring in store.table.rings
    ]
    state = {
        "store": {
            "table": table + [frames.get_state() for frames in vars(store.table).get("_frame_stores", ())],
            "infos": None if store.infos is None else [info for part in store.infos.parts for info in part],
            "steps": store._steps[held],
            "weights": store._weights[held],
            "dropped": store._dropped + store._head,
        },
        "open": [[env, *episode] for env, episode in options.pop("_open").items()],
        "rng": options.pop("_rng").bit_generator.state,
    }
    leaves = options.pop("_observations").spaces
    if contract := options.pop("contract", None):
        state |= {"contract": vars(contract.facts), "tally": options.pop("_tally")}
        selection = options.pop("selection")
        options = {"still_distance": 1e-3, "relay": None, "goal_parts": None, "objects": Objects()} | options
        options |= {
            "goal_selection_strategy": dict(zip(selection.names, selection.shares.tolist(), strict=True)),
            "horizon": selection.horizon,
            "relabel": "episode_end" if options.pop("_fixed") else "sample",
            "ends_on_success": contract._ends_on_success,
            "keep_extra_reward": contract._keep_extra_reward,
            "success_key": contract.facts.success_key,
        }
        if options["n_steps"] == 1 and options["gamma"] == 1:  # That stood for a discount that was not given.
            options["gamma"] = 0.99
        if "focus_moved" in leaves:
            options["relay"] = _releasing(options["relay"])
    _upgrade_buffer_state(state, bool(contract and options["objects"].credit_within), leaves)
    for holder in (leaves, options["obs_shape"]):
        _without_signals(holder)
    for name in ("_keys", "_space", "_per_node", "_leaks"):
        options.pop(name, None)
    pickled.clear()
    pickled |= {"options": options, "state": state}
