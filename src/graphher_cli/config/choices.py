"""Settles the `auto` choices of buffer, algorithm and policy, and refuses combinations that cannot work."""

from collections.abc import Collection
from typing import NamedTuple

from graphher_cli.config.capabilities import ALGORITHMS, AUTO, BUFFERS, POLICIES, ActionKind
from graphher_cli.errors import UsageError


class Choices(NamedTuple):
    """Names from the tables in `capabilities`, or `auto`."""

    buffer: str
    algo: str
    policy: str


class SpaceFacts(NamedTuple):
    """What the choices depend on. An env's spaces tell all of it, so it is known before any step."""

    actions: ActionKind
    goals: bool  # The observation has an achieved and a desired goal.
    graph: bool  # The policy gets a graph, from the env or from a pipeline.
    has_layout: bool  # `env.entity_graph` says how a graph could be made.
    images: bool = False  # The policy gets an image.


def fill_auto(named: Choices, facts: SpaceFacts, tuned: Collection[Choices] = (), offline: bool = False) -> Choices:
    """Replaces each `auto` in `named`, preferring the combinations that are `tuned` for this env."""
    buffer, algo, policy = named
    if policy == AUTO:
        needs_graph = facts.graph or (buffer != AUTO and "mlp" not in BUFFERS[buffer].policies)
        policy = "gnn" if needs_graph else "cnn" if facts.images else "mlp"
    if offline and algo == AUTO:
        algo = "iql" if facts.actions == "continuous" else "dqn"
    tuned = [option for option in tuned if option.policy == policy]
    if buffer == AUTO and algo != AUTO:
        buffer = _usual_buffer(facts, policy, on_policy=ALGORITHMS[algo].on_policy)
    elif buffer == AUTO and facts.goals and facts.actions != "other":
        buffer = "her"
    elif buffer == AUTO:
        buffer = min((option.buffer for option in tuned), default=_usual_buffer(facts, policy, on_policy=True))
    if algo == AUTO:
        # On a goal env `replay` is the control for `her`, and so takes the same algorithm.
        like = "her" if buffer == "replay" and facts.goals else buffer
        usual = "ddpg" if BUFFERS[like].hindsight and facts.actions == "continuous" else _algorithm_for(buffer, facts)
        tuned_algos = {option.algo for option in tuned if option.buffer == buffer}
        tuned_algos = tuned_algos or {option.algo for option in tuned if option.buffer == like}
        algo = usual if usual in tuned_algos else min(tuned_algos, default=usual)
    return Choices(buffer, algo, policy)


def require_fitting(chosen: Choices, facts: SpaceFacts) -> None:
    """Raises a `UsageError`, with the override that fixes it, if the three do not fit each other or the task."""
    buffer, algo, policy = chosen
    on_policy, policies = BUFFERS[buffer].on_policy, BUFFERS[buffer].policies
    other_buffer = f"buffer={_usual_buffer(facts, policy, on_policy=not on_policy)}"
    other_algo = f"algo={_algorithm_for(buffer, facts)}"
    if ALGORITHMS[algo].on_policy != on_policy:
        raise UsageError(f"algo={algo} cannot learn from buffer={buffer}. Use {other_buffer}, or {other_algo}.")
    if facts.actions not in ALGORITHMS[algo].actions:
        if facts.actions == "other" and not on_policy:
            raise UsageError(f"Off-policy algorithms take Box actions or one Discrete choice. Use {other_buffer}.")
        raise UsageError(f"algo={algo} cannot take this env's {facts.actions} actions. Use {other_algo}.")
    if POLICIES[policy].reads_graphs and not (facts.graph or facts.has_layout):
        fix = "policy=mlp" if "mlp" in policies else "buffer=rollout"
        raise UsageError(
            f"policy={policy} needs a graph, but this env is flat and has no entity layout. Use {fix}, or describe "
            "its entities in env.entity_graph. If it gives a graph as arrays, name them in pipeline.env.array_graph."
        )
    if facts.graph and not POLICIES[policy].reads_graphs:
        raise UsageError(f"policy={policy} cannot read graphs. Use policy=gnn.")
    if policy not in policies:
        fix = f"buffer={_usual_buffer(facts, policy, on_policy=on_policy)}"
        raise UsageError(f"buffer={buffer} cannot feed policy={policy}. Use {fix}, or policy={policies[0]}.")


def _usual_buffer(facts: SpaceFacts, policy: str, *, on_policy: bool) -> str:
    if on_policy:
        return "graph" if POLICIES[policy].reads_graphs else "rollout"
    return "her" if facts.goals else "replay"


def _algorithm_for(buffer: str, facts: SpaceFacts) -> str:
    if BUFFERS[buffer].on_policy:
        return "ppo"
    return "sac" if facts.actions == "continuous" else "dqn"
