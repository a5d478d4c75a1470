"""What a run prints while it goes, all to stderr."""

import sys
import time
from typing import Any

from gymnasium import spaces
from tqdm import tqdm

from graphher_cli.runs.journal import OUTCOMES
from graphher_cli.spaces.graphs import NodeChoice, Rows, has_graph, is_feature, row_shape
from graphher_cli.training.plan import Plan

PLAIN_LINE_SECONDS, BAR_SECONDS = 10.0, 0.1
SHORT_OUTCOMES = ("succ", "fail", "trunc", "term")  # the full names overflow a bar of under 110 columns


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")


def _shape(leaf: spaces.Space) -> str:
    if isinstance(leaf, NodeChoice):
        return "one node"
    if isinstance(leaf, spaces.Discrete):
        return f"one of {leaf.n}"
    size = "×".join(map(str, row_shape(leaf))) or "1"
    return f"{size} per {('node', 'edge')[leaf.column]}" if isinstance(leaf, Rows) else size


def summary(plan: Plan, **more: object) -> str:
    """What the checks found, and what will be trained."""
    settings, interface = plan.settings, plan.interface
    leaves = interface.observation_space.items()
    lines: dict[str, object] = {
        "env": f"{settings.env.id} × {settings.n_envs}{' in workers' if settings.workers else ''}",
        "observation": ", ".join(f"{key} ({_shape(leaf)})" for key, leaf in leaves if is_feature(key, leaf)),
        "action": _shape(interface.action_space),
        "success": plan.rule,
    }
    if has_graph(interface.codec.space):
        lines["padding"] = f"up to {plan.limits[0]} nodes and {plan.limits[1]} edges"
    if plan.contract is None:
        lines["reward"] = f"{min(plan.probe.rewards):.3g} to {max(plan.probe.rewards):.3g} under random actions"
    else:
        facts = plan.contract.facts
        lines["reward"] = (
            f"{facts.reward_range[0] + 0:.3g} to {facts.reward_range[1] + 0:.3g}; compute_reward "
            f"{'is batched' if facts.reward_batched else 'is called step by step'} and needs "
            f"{'info: ' + ', '.join(facts.info_keys) if facts.info_keys else 'no info'}"
        )
        unseen = not (facts.went_on_at_goal or facts.ended_at_goal)
        lines["ends at goal"] = "yes" if plan.contract.ends_on_success else "not seen yet" if unseen else "no"
    algo, policy = settings.algo.name.upper(), settings.policy.name
    lines |= {
        "algorithm": f"{algo}, policy={policy}, on {plan.device}, seed {settings.seed}",
        "input": " > ".join(plan.input_pipeline.names) or "as it is",
        "tuning": settings.tuning or "none",
        "buffer": f"{settings.buffer.name}, {plan.buffer_bytes / 1e6:,.1f} MB when full",
    }
    return "\n".join(f"{name:<13}{text}" for name, text in (lines | more).items())


class Progress:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, step: int, total: int) -> None:
        self._total, self._first, self._start = total, step, time.monotonic()
        self._shown = self._start
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(
                total=total, initial=step, unit=" steps", unit_scale=True, dynamic_ncols=True, leave=False,
                smoothing=0.05, mininterval=0, miniters=1,
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt} {rate_noinv_fmt} ETA {remaining}{postfix}",
            )  # fmt: skip

    def update(self, step: int, totals: dict[str, Any]) -> None:
        now = time.monotonic()
        if now - self._shown < (PLAIN_LINE_SECONDS if self._bar is None else BAR_SECONDS):
            return
        self._shown = now
        labels = SHORT_OUTCOMES if self._bar is not None and (self._bar.ncols or 0) < 110 else OUTCOMES
        values = ("-" if totals[name] is None else totals[name] for name in OUTCOMES)
        counts = " ".join(f"{label} {value}" for label, value in zip(labels, values, strict=True))
        if self._bar is not None:
            self._bar.set_postfix_str(counts, refresh=False)
            self._bar.update(min(step, self._total) - self._bar.n)
        elif rate := (step - self._first) / (now - self._start):
            eta = tqdm.format_interval(max(self._total - step, 0) / rate)
            say(f"step {step:,} of {self._total:,}: {rate:,.0f} steps/s, ETA {eta}, {counts}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
