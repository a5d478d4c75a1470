"""A run's config between composing and inspecting, when what depends on the env is still open."""

from __future__ import annotations

import copy
import re
from typing import TYPE_CHECKING, Any

from graphher_cli.config.capabilities import AUTO, COMPONENT, TABLES, lineage
from graphher_cli.config.choices import Choices, SpaceFacts, fill_auto
from graphher_cli.config.composer import Composer, Config
from graphher_cli.config.sections import Section
from graphher_cli.config.settings import OWN_REWARDS, EnvSettings, GoalSettings, OfflineSettings, Seed, Settings
from graphher_cli.config.tasks import task_env
from graphher_cli.errors import UsageError, suggest

if TYPE_CHECKING:  # Scenes import Gymnasium, for which a misspelt key should not have to wait.
    from graphher_cli.scenes.scene import Scene


class _KnownAtOnce(Section):
    """The keys that are needed to look at the run's folder and to build its env."""

    env: EnvSettings
    seed: Seed
    run_dir: str | None = None
    offline: OfflineSettings = OfflineSettings()


class Draft:
    """The composition of a command's overrides, which gives the settings once the env's facts are known.

    Making one refuses misspelt keys. It builds no env, and imports torch only for a user's algorithm.
    """

    def __init__(self, composer: Composer, overrides: list[str]) -> None:
        self.composer, self.overrides = composer, overrides
        composed = composer.compose(overrides)
        self.config = composer.plain(composed)
        first = _KnownAtOnce.checked({key: self.config[key] for key in _KnownAtOnce.model_fields if key in self.config})
        self.env, self.seed, self.run_dir = first.env, first.seed, first.run_dir
        self._offline = bool(first.offline.updates)
        self._task: str | None = None
        self.wandb_names: dict[str, str] = {}  # A sweep's group and name for W&B, where the config gives none.
        self._groups: Any = composed.hydra.runtime.choices
        self._named = _named_choices(self.config)
        self._tunings = composer.options("tuned")
        self._tuned_like = Choices(*map(self._tuned_ancestor, Choices._fields, self._named))
        self._step_action: Config | None = None
        self._composed = {tuple(overrides): self.config}

    def with_goal(self, settled: GoalSettings | None) -> Draft:
        """This draft with `settled`'s reward, radius and tolerance, where its own `env.goal` leaves them open."""
        if self.env.goal is None or settled is None:
            return self
        left_open = [key for key in ("reward", "radius", "tolerance") if getattr(self.env.goal, key) in (AUTO, None)]
        taken = {key: getattr(settled, key) for key in left_open}
        draft = copy.copy(self)
        draft.env = self.env.model_copy(update={"goal": self.env.goal.model_copy(update=taken)})
        return draft

    def of_task(self, name: str) -> Draft:
        """This draft with one of `env.tasks` as its only task."""
        draft = copy.copy(self)
        draft.env, draft._task = self.env.of_task(name), name
        return draft

    def with_task_goals(self, settled: dict[str, GoalSettings | None]) -> Draft:
        """As `with_goal`, for each of `env.tasks`. `env.goal` then takes the values of the first."""
        tasks = copy.deepcopy(self.env.tasks)
        for name in self.env.task_names:
            if goal := self.of_task(name).with_goal(settled.get(name)).env.goal:
                entry: Any = tasks[name]
                entry["goal"] = entry.get("goal", {}) | goal.model_dump(include={"reward", "radius", "tolerance"})
        draft = copy.copy(self.with_goal(next(filter(None, settled.values()), None)))
        draft.env = draft.env.model_copy(update={"tasks": tasks})
        return draft

    def with_step_action(self, arguments: Config | None) -> Draft:
        """This draft with the `step_action` piece if there are arguments for it and no other action pieces."""
        draft = copy.copy(self)
        draft._step_action = arguments or self._step_action
        return draft

    def choices(self, facts: SpaceFacts) -> Choices:
        """The buffer, algorithm and policy. A combination with a file tuned/ENV_BUFFER_ALGO_POLICY is preferred."""
        names = (f"({'|'.join(TABLES[group])})" for group in Choices._fields)
        pattern = "_".join([re.escape(self.env.name), *names])
        tuned = [Choices(*match.groups()) for name in self._tunings if (match := re.fullmatch(pattern, name))]
        like = fill_auto(self._tuned_like, facts, tuned, self._offline)
        return Choices(*(filled if name == AUTO else name for name, filled in zip(self._named, like, strict=True)))

    def chosen(self, facts: SpaceFacts, scene: Scene | None = None) -> Config:
        """The config with the files of its choices and the tuning for `scene`, but not the scene's own pieces."""
        chosen = self.choices(facts)
        picks = [f"{group}={name}" for group, name in chosen._asdict().items() if self._groups.get(group) == AUTO]
        overrides = [*self.overrides, *picks]  # Of two overrides of one group, Hydra takes the later.
        if self._offline and "tuned/offline" in self._groups:
            overrides.insert(0, "tuned/offline=any")
        # On a goal env `replay` is the control for `her`, and takes its config so that they differ in hindsight alone.
        control = facts.goals and chosen.buffer == "replay" and self._groups.get("buffer") in (AUTO, "replay")
        if control := control and not self._has_own_tuning(chosen):
            overrides += ["buffer=her", "buffer.name=replay", f"~buffer.{COMPONENT}"]
        like = Choices(*map(self._tuned_ancestor, Choices._fields, chosen))
        if like != chosen and "tuned" in self._groups:
            overrides = [f"tuned/any={'_'.join(like)}", f"tuned={self.env.name}_{'_'.join(like)}", *overrides]
        if self.config.get("planner") == "graph" and chosen.buffer == "her" and "tuned/planner" in self._groups:
            overrides = [f"tuned/planner={'discrete' if like.algo == 'dqn' else 'continuous'}", *overrides]
        config = self._compose(overrides)
        if scene and "tuned/scene" in self._groups and str(config.get("tuning") or "any/").startswith("any/"):
            option = f"{like.algo}_{like.policy}"
            goal = self.env.goal.model_dump() if self.env.goal else {}
            options = [f"pose_{option}"] * bool(goal.get("angles"))
            options += [f"flag_{option}"] * (goal.get("reward") in OWN_REWARDS)
            option = next(one for one in [*options, option, "any"] if one in self.composer.options("tuned/scene"))
            config = self._compose([f"tuned/scene={option}", *overrides])
        if self._task is not None:
            config = config | {"env": task_env(config["env"], self._task)}
        elif self.env.tasks:
            config = config | {"env": config["env"] | {"tasks": self.env.tasks}}
        if self.env.goal:
            config = config | {"env": config["env"] | {"goal": self.env.goal.model_dump()}}
        if self._step_action and not config["pipeline"]["action"]:
            config = config | {"pipeline": config["pipeline"] | {"action": {"step_action": self._step_action}}}
        return _without_hindsight(config) if control else config

    def settings(self, facts: SpaceFacts, scene: Scene | None = None, masked: bool = False) -> Settings:
        """The settings for an env with these facts, this scene and, if `masked`, an action mask."""
        from graphher_cli.config.scene_config import with_scene

        config = with_scene(self.chosen(seen_through(facts, scene), scene), scene)
        if masked and config["env"].get("mask_actions") is None:
            config["env"]["mask_actions"] = True
        settings = Settings.checked(config)
        if settings.demos.source is not None and self.env.action_repeat not in (AUTO, 1):
            raise UsageError("Demonstrations choose an action at every step, so set env.action_repeat=1 or drop them.")
        if settings.demos.source is not None or settings.env.action_repeat == AUTO:
            settings.env.action_repeat = 1
        settings.require_within_limits()
        for key, name in self.wandb_names.items() if settings.logger.wandb else ():
            setattr(settings.logger.wandb, key, getattr(settings.logger.wandb, key) or name)
        return settings

    def _tuned_ancestor(self, group: str, name: str) -> str:
        """The option whose tuning files apply: this one or, if no file names it, the nearest that it extends."""
        if name == AUTO:
            return name
        options, files = lineage(group, name), [*self._tunings, *self.composer.options("tuned/any")]
        return next((one for one in options[:-1] if any(f"_{one}_" in f"_{file}_" for file in files)), options[-1])

    def _has_own_tuning(self, chosen: Choices) -> bool:
        name = "_".join(chosen)
        return f"{self.env.name}_{name}" in self._tunings or name in self.composer.options("tuned/any")

    def _compose(self, overrides: list[str]) -> Config:
        if (key := tuple(overrides)) not in self._composed:
            self._composed[key] = self.composer.plain(self.composer.compose(overrides))
        return self._composed[key]


def seen_through(facts: SpaceFacts, scene: Scene | None) -> SpaceFacts:
    """`facts` as the policy meets them. With several objects, the scene decides whether it gets a graph."""
    return facts._replace(graph=not scene.objects.focus, has_layout=True) if scene and scene.objects else facts


def _without_hindsight(config: Config) -> Config:
    from graphher_cli.config.constructors import hindsight_keys

    dropped = hindsight_keys()
    return config | {"buffer": {k: v for k, v in config["buffer"].items() if k not in dropped}, "pass_mark": None}


def _named_choices(config: Config) -> Choices:
    """What the config names. A user's algorithm counts as the bundled one that it extends."""
    names = {group: str(config[group].get("name")) for group in TABLES}
    if target := config["algo"].get("_target_"):
        from graphher_cli.config.constructors import bundled_algorithm

        if names["algo"] == AUTO:
            raise UsageError("algo._target_ needs the settings of an algorithm to start from, as in algo=td3.")
        names["algo"] = bundled_algorithm(names["algo"], target)
    for group, name in names.items():
        if name != AUTO and name not in TABLES[group]:
            raise UsageError(f"Unknown {group} '{name}'. {suggest(name, TABLES[group])}")
    return Choices(**names)
