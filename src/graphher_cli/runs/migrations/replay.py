"""Buffers, the goal contract and the focus, as format 1 stored them."""

from typing import Any

from graphher_cli.runs.migrations import RENAMED, Stored, upgrades

RENAMED |= {
    "buffers.frames": "buffers.table",
    "goals.leaks": None,
    "goals.objects": "goals.rewards",
    "goals.selection": "buffers.samplers",
}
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
    from graphher_cli.spaces.images import frame_shape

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
    from graphher_cli.spaces.images import is_image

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
