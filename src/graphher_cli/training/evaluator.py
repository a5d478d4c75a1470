"""The evaluations that a run makes while it trains: when they are played, their scores, and the best model."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from graphher_cli.agent import evaluation
from graphher_cli.agent.agent import Agent, saved_model
from graphher_cli.agent.behaviour import Behaviour
from graphher_cli.agent.workers import EnvWorker, started_workers
from graphher_cli.config.constructors import policy_recipe
from graphher_cli.config.environment import build_env
from graphher_cli.config.settings import Settings
from graphher_cli.envs.adapter import random_action
from graphher_cli.envs.outcomes import Outcome
from graphher_cli.envs.vector.tracker import EpisodeTracker
from graphher_cli.errors import UsageError
from graphher_cli.runs.episode_log import EpisodeLog
from graphher_cli.runs.folder import RunFolder
from graphher_cli.runs.logs import BEHAVIOURS
from graphher_cli.spaces.codec import Arrays
from graphher_cli.training.checks import CheckedRun
from graphher_cli.training.console import say, warn
from graphher_cli.training.probe import SHARING_TEST_STEPS, first_env, trial_envs
from graphher_cli.training.snapshot import require_finite, rng_kept
from graphher_cli.video import camera

SCORES = ("success_rate", "success_any_step", "return", "length", *BEHAVIOURS)

Result = dict[str, Any]
Stop = Callable[[], bool]


class Played(NamedTuple):
    """An evaluation's episodes, and the saved form of the model that played them."""

    outcomes: list[Outcome]
    variants: dict[str, list[Outcome]]  # the episodes of each of `eval.variants`, and the `sampled` ones
    model: dict[str, Any]


class Evaluator:
    """Plays and scores a model's evaluations, without changing what is trained.

    An evaluation is played between rollouts if its env is known to be apart from the training envs. Otherwise they may
    be one robot or simulator, so it waits until the first training env has ended its episode.
    """

    def __init__(self, checked: CheckedRun, model: Any, folder: RunFolder, log: EpisodeLog) -> None:
        self._task, self._settings = checked.task, checked.settings
        self._model, self._folder, self._log = model, folder, log
        planner = getattr(model, "planner", None)
        self._agent = Agent(model.policy, self._task.interface, planner and planner.navigator)
        self.last: Result | None = None
        self.best: Result | None = None
        self.seconds = 0.0  # spent on evaluations by this process
        self._best_model: dict[str, Any] | None = None
        self._waits = self._settings.eval.in_training_env
        self._uncounted: Played | None = None  # an evaluation within the current rollout
        self._records_video = self._settings.eval.video
        self._workers: list[EnvWorker] = []
        self._variant_envs: dict[str, gymnasium.Env] = {}  # Each is built for its first evaluation.
        self._opened = contextlib.ExitStack()

    @property
    def step(self) -> int:
        """The step of the last evaluation, or 0."""
        return 0 if self.last is None else int(self.last["step"])

    def test_for_sharing(self, reset_training_envs: Callable[[], None]) -> None:
        """Finds out whether evaluations must wait. This may call `reset_training_envs`, but never steps them.

        The evaluation env plays the same steps twice. Before the very last one, the training envs are reset.
        """
        settings = self._settings
        if self._waits or not settings.eval.episodes or (settings.eval.every or np.inf) >= settings.last_step:
            return
        with rng_kept():
            *expected, expected_last = self._random_steps()
            again = self._random_steps()
            repeats = all(map(data_equivalence, expected, itertools.islice(again, len(expected))))
        # A reset shows only if the steps have led away from the start, which a coarse sensor may not see.
        has_moved = not all(data_equivalence(expected[0], later) for later in expected[1:])
        if not repeats or (self._task.probe.moves and not has_moved):  # A real robot, for one, ignores its seed.
            self._waits = _may_share_first_env(settings)
            return
        reset_training_envs()
        with rng_kept():
            last = next(again)
        self._waits = not data_equivalence(expected_last, last)
        if self._waits and not _may_share_first_env(settings):
            if _has_jumped(last, expected_last, self._model._last_obs):
                raise UsageError("The envs move each other, so they share one robot or simulator. Set n_envs=1.")
            self._waits = False  # They share only a random generator, which moves none of them.
        if self._waits:  # That last step has moved the training env too.
            self._model.env.restart_first_env()

    def _random_steps(self) -> Iterator[Any]:
        envs: Any = trial_envs(self._task.env, self._task.interface, self._task.rule)
        envs.action_space.seed(0)
        for step in range(SHARING_TEST_STEPS // 2):
            random.seed(step)  # Some envs draw from the global generators.
            np.random.seed(step)
            if not step:
                yield (observation := envs.reset())
            action = random_action(envs.action_space, envs.observation_space, first_env(observation))
            observation = envs.step(np.array([action]))[0]
            yield observation

    def start_workers(self) -> None:
        """Starts the `eval.workers`, which get ready while the run trains."""
        if not self._waits:
            workers = started_workers(self._settings, self._task.rule, self._settings.eval.episodes)
            self._workers = self._opened.enter_context(workers)

    def before_step(self, envs: EpisodeTracker) -> None:
        """If evaluations wait, and the next step makes one due, has it played at the episode's end."""
        following = envs.steps + envs.num_envs * self._task.interface.action_repeat
        if self._waits and self._uncounted is None and self._is_due(following):
            envs.call_between_episodes(lambda: self._play_between_episodes(envs.steps))

    def _play_between_episodes(self, step: int) -> None:
        """No signal cuts it short, because the step that ended the episode is still under way."""
        if step < self._settings.last_step:  # The run's last evaluation follows its last update.
            self._uncounted = self._play(step, stop=lambda: False)

    def _is_due(self, step: int) -> bool:
        every = self._settings.eval.every
        return bool(self._settings.eval.episodes) and every is not None and step // every > self.step // every

    def reached_target(self) -> bool:
        """Whether the last evaluation has reached `eval.stop_at`."""
        target = self._settings.eval.stop_at
        return target is not None and self.last is not None and self.last["success_rate"] >= target

    def evaluate(self, step: int, at_end: bool, stop: Stop) -> dict[str, Any] | None:
        """Counts an evaluation within the last rollout, and plays one if it is due. Returns the scores to log.

        Returns None if `stop` has cut the evaluation short. A resumed run then repeats it.
        """
        scores: dict[str, Any] = {}
        if (played := self._uncounted) is not None:
            self._uncounted = None
            with contextlib.suppress(FileNotFoundError):  # Loggers find a video by the step of its row.
                self._folder.video_path(played.model["step"]).replace(self._folder.video_path(step))
            scores = self._count(played)
            if self.reached_target():
                return scores
        # The run's last evaluation never waits, since no training follows it.
        is_last = at_end and self._settings.eval.episodes and step > self.step
        is_offline = step <= self._settings.offline.updates  # No episode is under way, so nothing has to wait.
        if is_last or (self._is_due(step) and (is_offline or not self._waits)):
            played = self._play(step, (lambda: False) if scores else stop)  # A stop would lose those scores.
            if is_offline and self._waits:
                self._model.env.restart_first_env()
            return None if played is None else self._count(played)
        return scores

    def _play(self, step: int, stop: Stop) -> Played | None:
        settings, started = self._settings, time.perf_counter()
        require_finite(self._model)
        self._model.policy.set_training_mode(False)
        episodes, seed = settings.eval.episodes, settings.evaluation_seed
        play = partial(
            evaluation.play, self._agent, rule=self._task.rule, episodes=episodes, seed=seed,
            max_steps=settings.eval.max_steps, info_keys=settings.log.info_keys, stop=stop,
            behaviour=Behaviour(self._agent, settings.scene), tasks=settings.env.task_names,
        )  # fmt: skip
        with rng_kept():
            outcomes = play(self._task.env, workers=self._workers)
            variants = {name: play(self._variant_env(name)) for name in settings.eval.variants}
            if settings.eval.sampled:
                variants["sampled"] = play(self._task.env, deterministic=False)
            if self._records_video and not stop():
                self._record_video(
                    step, lambda env, draw: play(env, episodes=1, on_step=draw, tasks=settings.env.task_names[:1])
                )
        self.seconds += time.perf_counter() - started
        if stop():
            self._folder.video_path(step).unlink(missing_ok=True)
            return None
        return Played(outcomes, variants, self.saved_model() | {"step": step})

    def _variant_env(self, name: str) -> gymnasium.Env:
        if name not in self._variant_envs:
            env = build_env(self._settings.env, self._settings.seed, **self._settings.eval.variants[name])
            self._variant_envs[name] = self._opened.enter_context(contextlib.closing(env))
        return self._variant_envs[name]

    def _record_video(self, step: int, play: Callable[[gymnasium.Env, camera.OnStep], list[Outcome]]) -> None:
        """Records in an env of its own, since drawing changes some envs' state. A failure only ends the recording."""
        try:
            with self._folder.new_video(step) as path:
                camera.record(partial(build_env, self._settings.env, self._settings.seed), play, path)
        except Exception as error:
            self._records_video = False
            warn(f"Training goes on without evaluation videos. {camera.explain(error)}")

    def _count(self, played: Played) -> dict[str, Any]:
        """Notes an evaluation's result, keeps its model if that is the best, and returns the scores to log."""
        keys = self._settings.log.info_keys
        result = {"step": played.model["step"], **evaluation.summarise(self._log.judge(played.outcomes), keys)}
        variants = {name: evaluation.summarise(self._log.judge(one), keys) for name, one in played.variants.items()}
        self.last = result | ({"variants": variants} if variants else {})
        if _is_best(result, self.best):
            self.best, self._best_model = self.last, played.model
            self._folder.save_model("best", played.model)
        parts = result.get("tasks", {}) | variants
        say(f"step {self.step:,}: {evaluation.describe(result, keys)}{evaluation.describe_parts(parts, keys)}")
        results = {"eval": result} | {f"eval/{name}": part for name, part in parts.items()}
        return {f"{prefix}/{name}": one.get(name) for prefix, one in results.items() for name in (*SCORES, *keys)}

    def saved_model(self) -> dict[str, Any]:
        """The model as it is now, in the form that a run's folder holds."""
        recipe = policy_recipe(self._settings.policy, self._settings.algo)
        saved = saved_model(self._model, recipe, self._task.interface, self._task.rule)
        return saved | {"step": self._settings.step_of(self._model)}

    def get_state(self) -> dict[str, Any]:
        """Its entries of a checkpoint."""
        return {"last_eval": self.last, "best_eval": self.best, "best_model": self._best_model}

    def set_state(self, checkpoint: dict[str, Any]) -> None:
        """Goes back to a checkpoint. A killed run may have left a best model from after it, which is replaced."""
        self.last, self.best, self._best_model = (checkpoint[key] for key in ("last_eval", "best_eval", "best_model"))
        if self._best_model is not None:
            self._folder.save_model("best", self._best_model)

    def close(self) -> None:
        """Closes the workers, and the envs of the variants."""
        self._opened.close()


def _may_share_first_env(settings: Settings) -> bool:
    """Whether the first training env is the only one, or the only one that is built as the evaluation env is."""
    own, each = settings.env.kwargs, itertools.cycle(settings.env.per_env_kwargs or [{}])
    first, *others = (own | more == own for more in itertools.islice(each, settings.n_envs))
    return not others or (first and not any(others))


def _has_jumped(observed: Arrays, expected: Arrays, starts: Arrays) -> bool:
    """Whether the values in which an env has surprised are nearer to some training env's start than to `expected`."""
    got, meant, others = (
        np.hstack([arrays[key].reshape(len(arrays[key]), -1) for key in observed]).astype(float)
        for arrays in (observed, expected, starts)
    )
    differs = (got != meant)[0]
    return bool(np.abs(others - got)[:, differs].sum(1).min() <= np.abs(meant - got).sum())


def _is_best(result: Result, best: Result | None) -> bool:
    """Compares by success rate or, without a success signal, by return. Among equals the later one wins."""
    score = "return" if result["success_rate"] is None else "success_rate"
    return best is None or best[score] is None or result[score] >= best[score]
