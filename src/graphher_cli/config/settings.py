"""The typed form of a config: each key with its type, bounds, default and meaning.

Hydra composes on top of these defaults, and scripts/config_reference.py makes the manual's list of keys from them.
The arguments of an algorithm, a buffer, a policy or a piece are stated by its constructor instead.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from graphher_cli.config import limits
from graphher_cli.config.capabilities import BUFFERS, POLICIES
from graphher_cli.config.sections import OpenSection, Section
from graphher_cli.config.tasks import task_entries, task_env
from graphher_cli.errors import UsageError

if TYPE_CHECKING:
    from graphher_cli.spaces.poses import Pose

RESERVED_NAMES = {
    *("step", "env", "length", "return", "return_std", "episodes", "success", "success_rate", "success_key"),
    *("failed", "truncated", "terminated", "success_any_step", "sampled", "variants"),
}


def _with_target(spec: Any) -> dict[str, Any]:
    if not isinstance(spec, dict) or not isinstance(spec.get("_target_"), str):
        raise ValueError("each object needs a _target_, as in {_target_: module.Class}")
    return spec


def _column_name(name: str) -> str:
    if name in RESERVED_NAMES or not name.isprintable() or "/" in name or not name:
        raise ValueError(f"'{name}' cannot name a column of the logs, which have it already or use its characters")
    return name


def setting(default: Any, meaning: str) -> Any:
    """A key's default, or `...` if it has none, and its line in the config reference."""
    return Field(default, description=meaning)


Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Episodes = Annotated[int, Field(gt=0, le=limits.MAX_SIZES["eval.episodes"])]  # What one command may play.
Target = Annotated[dict[str, Any], pydantic.BeforeValidator(_with_target)]  # An object for Hydra to instantiate.
ColumnName = Annotated[str, pydantic.AfterValidator(_column_name)]
# With these as `env.goal.reward`, the tolerance serves hindsight alone. An unsettled `auto` pays as `flag` does.
OWN_REWARDS = ("flag", "env", "auto")


class GoalPlace(Section):
    """Where an env keeps one of its goals. A plain list stands for columns of the observation."""

    key: str | None = None
    info: str | None = None
    columns: Annotated[list[int], Field(min_length=1)] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_columns(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("key") and value.get("info"):
            raise ValueError("a goal is under a key of the observation or of the info, so set only one of the two")
        return {"columns": value} if isinstance(value, list) else value


class DesiredPlace(GoalPlace):
    """Where the desired goal is, or else what it is: a `value`, or an `offset` from the achieved goal at the reset."""

    value: Annotated[list[float], Field(min_length=1)] | None = None
    offset: Annotated[list[float], Field(min_length=1)] | None = None

    @pydantic.model_validator(mode="after")
    def _from_one_source(self) -> Self:
        if (self.value or self.offset) and len(self.model_dump(exclude_none=True)) > 1:
            raise ValueError("a value or an offset is the whole goal, so set nothing beside it")
        return self


class GoalSettings(Section):
    """`env.goal`: makes a goal env of one that keeps its goals in columns or in `info`."""

    achieved: GoalPlace = setting(..., "A list of columns, or `{key: …}` or `{info: …}` with optional `columns`.")
    desired: DesiredPlace = setting(
        ..., "The same, or a constant `{value: […]}`, or `{offset: […]}` from the achieved goal at the reset."
    )
    tolerance: NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | None = setting(
        None,
        "The distance within which a goal is met, or one for each column. `null` is a fifth of the first distance.",
    )
    reward: Literal["auto", "flag", "tolerance", "env"] = setting(
        "auto",
        "What is learnt: the success `flag`, the `tolerance` test or the `env`'s reward. `auto` prefers the flag.",
    )
    angles: list[NonNegativeInt] = setting([], "Those of the goal's own columns that are angles, in radians.")
    quaternion: Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)] | None = setting(
        None, "Those that are a quaternion, in the order w, x, y, z."
    )
    symmetry: PositiveInt = setting(1, "How often the object looks the same in one turn, about its own z axis.")
    radius: PositiveFloat | None = setting(None, "The distance that one radian counts as. `null` measures one.")
    levels: Annotated[int, Field(ge=1, le=8)] | None = setting(
        None, "The tolerance test is the mean of so many, each 3 times as loose. `null` is 5 with a rotation, else 1."
    )

    @property
    def pose(self) -> "Pose":
        """The goal's rotations."""
        from graphher_cli.spaces.poses import Pose  # It brings in NumPy, which Tab completion does without.

        return Pose(self.angles, self.quaternion or (), self.symmetry, self.radius or 1.0)

    @property
    def n_levels(self) -> int:
        """`levels`, or its default."""
        return self.levels or (5 if self.pose.columns else 1)


class EnvSettings(Section):
    """`env`: which env to build, and how to read its success and its graphs."""

    name: str = setting(..., "Names the folder under `runs/`.")
    id: str | None = setting(
        None, "A Gymnasium id. `my_module:MyEnv-v0` imports the module first, and `my_module:MyEnv` names a class."
    )
    kwargs: dict[str, Any] = setting({}, "Arguments of the env's constructor.")
    per_env_kwargs: list[dict[str, Any]] = setting(
        [], "Further arguments. The training envs take one entry each, in turn."
    )
    tasks: dict[ColumnName, dict[str, Any] | None] = setting(
        {}, "Trains one policy on several tasks: a name, and its further kwargs, `id` and `goal`. `null` drops one."
    )
    max_episode_steps: PositiveInt | None = setting(None, "Replaces the registered time limit.")
    action_repeat: Literal["auto"] | PositiveInt = setting(
        "auto", "The env steps for which an action is held. `auto` follows from the scene, and is 1 without one."
    )
    training_episode_steps: PositiveInt | Annotated[list[PositiveInt | None], Field(min_length=1)] | None = setting(
        None, "Truncates training episodes after this many env steps. A list gives the envs one limit each, in turn."
    )
    train_past_success: bool = setting(
        False, "Training episodes go on where the env ends them with a success. It must bear being stepped on."
    )
    wrappers: list[Target] = setting([], "Gymnasium wrappers, innermost first, each with a `_target_`.")
    goal: GoalSettings | None = setting(None, "Makes a goal env of one that keeps its goal in columns or in `info`.")
    drop_keys: list[str] = setting([], "Keys of a `Dict` observation to leave out.")
    mask_actions: bool | None = setting(None, "Whether an action mask is obeyed. `null` obeys one if the env has it.")
    success_key: str | None = setting(None, "The info key for success, if it is neither `is_success` nor `success`.")
    success_threshold: float | None = setting(None, "The return that counts as success.")
    max_nodes: PositiveInt | None = setting(
        None, "The size that graphs are padded to. `null` is the env's attribute, or well above its first graphs."
    )
    max_edges: PositiveInt | None = setting(None, "The same for edges.")
    entity_graph: dict[str, Any] | None = setting(None, "How `policy=gnn` reads a flat observation as a graph.")
    scene: dict[str, Any] | None = Field(
        None, exclude=True, description="The env's own scene, which `scene=auto` takes instead of looking for one."
    )

    @property
    def task_names(self) -> list[str]:
        """The names of `tasks`, in order."""
        return list(task_entries({"tasks": self.tasks}))

    def of_task(self, name: str) -> "EnvSettings":
        """The settings of one of `tasks`, as if it were the only one."""
        return EnvSettings.checked(task_env(self.model_dump() | {"scene": self.scene}, name), f"env.tasks.{name}.")


class BufferSettings(OpenSection):
    """`buffer`: the arguments of the buffer's class."""

    name: Literal[tuple(BUFFERS)]  # type: ignore[valid-type]


class AlgoSettings(OpenSection):
    """`algo`: the arguments of the algorithm's class. SB3 states no bounds for its own, so they stand here."""

    name: str
    learning_rate: PositiveFloat | Target
    final_learning_rate: NonNegativeFloat | None = setting(None, "The learning rate falls linearly to this.")
    gamma: Share
    gae_lambda: Share | None = None
    tau: Annotated[float, Field(gt=0, le=1)] | None = None
    batch_size: PositiveInt | None = None
    buffer_size: PositiveInt | None = None
    learning_starts: NonNegativeInt | None = None
    train_freq: PositiveInt | tuple[PositiveInt, Literal["step", "episode"]] | None = None
    gradient_steps: Annotated[int, Field(ge=-1)] | None = None
    n_steps: PositiveInt | None = None
    n_epochs: PositiveInt | None = None
    policy_delay: PositiveInt | None = None
    target_update_interval: PositiveInt | None = None
    clip_range: PositiveFloat | Target | None = None
    action_noise: Target | None = None
    max_grad_norm: PositiveFloat | None = None
    ent_coef: NonNegativeFloat | Annotated[str, Field(pattern=r"^auto(_0*\.?0*[1-9][\d.]*)?$")] | None = None
    target_entropy: float | Literal["auto"] | None = None
    target_policy_noise: NonNegativeFloat | None = None
    target_noise_clip: NonNegativeFloat | None = None
    top_quantiles_to_drop_per_net: NonNegativeInt | None = None
    exploration_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    exploration_initial_eps: Share | None = None
    exploration_final_eps: Share | None = None

    @property
    def target(self) -> str | None:
        """`_target_`: the dotted name of a user's class, which replaces the bundled one."""
        return (self.model_extra or {}).get("_target_")


class PolicySettings(OpenSection):
    """`policy`: the arguments of the policy's class. Those here are classes, which YAML gives by name."""

    name: Literal[tuple(POLICIES)]  # type: ignore[valid-type]
    action: Literal["auto", "graph", "per_node", "node"] = setting(
        ..., "`graph` (one action), `per_node`, `node` (the choice of a node), or `auto`, from the env's spaces."
    )
    activation_fn: Literal["ReLU", "Tanh", "ELU", "GELU", "SiLU", "LeakyReLU"] | None = setting(
        None, "The activation in `mlp` and `cnn`."
    )
    features_extractor_class: str | None = setting(None, "An SB3 features extractor, as `module.Class`.")
    features_extractor_kwargs: dict[str, Any] | None = setting(None, "Its arguments.")


class PipelineSettings(Section):
    """`pipeline`: the pieces in each of the four places by name, which `build_pipeline` checks."""

    env: dict[str, Any] | None = setting({}, "Pieces between the env and the buffer. `null` removes a piece.")
    input: dict[str, Any] | None = setting({}, "Pieces before the networks, in acting and in learning.")
    learner: dict[str, Any] | None = setting({}, "Pieces that change sampled transitions.")
    action: dict[str, Any] | None = setting({}, "Pieces between the policy and the env.")


class DemoSettings(Section):
    """`demos`: the demonstrations to learn from, and how."""

    source: Annotated[str, Field(min_length=1)] | None = setting(
        None, "A Minari or LeRobot dataset's folder, a local Minari id, or an OGBench `.npz` file."
    )
    keys: dict[str, str | list[str]] = setting(
        {}, "For a key of the observation, `action`, `reward` or `success`: its columns in a LeRobot or OGBench file."
    )
    clip_actions: bool = setting(False, "Clips demonstrated actions to the env's range, instead of refusing them.")
    share: Share = setting(0.25, "The share of each batch that is demonstrated.")
    cloning: NonNegativeFloat | None = setting(
        None, "The weight of the cloning loss. `null` is 1,000, or none for DQN."
    )
    cloning_half_life: PositiveInt | None = setting(
        3_000, "The env steps in which that weight halves; `null` keeps it."
    )
    return_filter: bool = setting(True, "Clones only episodes that beat the run's own, and only while they are ahead.")
    q_filter: bool = setting(False, "Clones a step only where the critic prefers it to the actor's.")
    temperature: NonNegativeFloat = setting(2.0, "How much more the better steps are cloned; 0 clones all alike.")
    cloning_floor: Share = setting(
        0.03, "With hindsight, the share of that weight which successful episodes keep, the run's own among them."
    )
    shuffle_echoes: bool = setting(True, "Keeps the clone from copying columns that only repeat the last action.")
    pretrain_updates: NonNegativeInt = setting(2_500, "Updates on demonstrations alone, before the first env step.")


class OfflineSettings(Section):
    """`offline`: training on `demos.source` alone."""

    updates: NonNegativeInt = setting(
        0, "Updates before any env step. Each is a step of the logs. `total_steps` is then 0 unless given."
    )


class PlanningSettings(Section):
    """`planning`: the graph of `planner=graph`, and how it is followed."""

    spacing: PositiveFloat | None = setting(None, "The distance between nodes. `null` is the goal's tolerance.")
    max_nodes: Annotated[int, Field(ge=2)] = setting(4_000, "Beyond this many nodes, the spacing is widened.")
    lookahead: Annotated[int, Field(ge=1, le=100)] = setting(2, "How many nodes ahead a waypoint lies.")
    patience: PositiveInt = setting(40, "The actions without progress after which an edge has failed.")
    check_layout: bool = setting(True, "Stops planning if the walls are found to move between episodes.")


class Practice(Section):
    """A stage's `practice`: goals that the learner moves, to where hindsight has something to build on."""

    share: Share = setting(..., "The share of episodes whose goal is moved.")
    offset: Annotated[list[float], Field(min_length=1)] = setting(..., "The furthest that it moves.")


class Stage(Section):
    """An entry of `curriculum`."""

    kwargs: dict[str, Any] = setting({}, "Env arguments, laid over `env.kwargs` and `env.per_env_kwargs`.")
    steps: PositiveInt | None = setting(None, "The stage ends after this many steps of its own.")
    success_rate: Share | None = setting(None, "It also ends once this share of its last `episodes` succeed.")
    episodes: PositiveInt = setting(50, "The number of training episodes that this share is taken over.")
    practice: Practice | None = setting(None, "Practice goals.")


class WandbSettings(Section):
    """`logger.wandb`: the arguments of `wandb.init`."""

    project: str = "graphher"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] | None = None
    mode: Literal["online", "offline", "disabled"] | None = None


class NoSettings(Section):
    """The section of a logger that has no keys."""


class LoggerSettings(Section):
    """`logger`: a logger is on if its section is there."""

    filled_by_options = True

    csv: NoSettings | None = None
    tensorboard: NoSettings | None = None
    wandb: WandbSettings | None = setting(
        None, "`project`, `entity`, `group`, `name`, `tags` and `mode` of `wandb.init`."
    )


class EvalSettings(Section):
    """`eval`: the evaluations during training."""

    every: PositiveInt | None = setting(5_000, "Steps between evaluations; `null` evaluates only at the end.")
    episodes: NonNegativeInt = setting(20, "Episodes in each, and for each task; 0 turns evaluation off.")
    stop_at: Share | None = setting(None, "Ends the run at this evaluated success rate.")
    seed: Seed | None = setting(None, "Seeds the evaluation episodes; `null` takes the run's seed.")
    max_steps: PositiveInt = setting(10_000, "Ends the episodes of an env that has no time limit.")
    video: bool = setting(False, "Records a video at each evaluation.")
    in_training_env: bool = setting(
        False, "Evaluates in the first training env, for an env that cannot be opened twice."
    )
    variants: dict[ColumnName, dict[str, Any]] = setting(
        {}, "More evaluation envs: a name, and the env's further kwargs."
    )
    sampled: bool = setting(False, "Also plays each evaluation with sampled actions.")
    workers: NonNegativeInt = setting(0, "Further processes that share the episodes, which must be independent.")


class LogSettings(Section):
    """`log`: the rows of metrics.csv."""

    every: PositiveInt = setting(1_000, "Steps between rows of `metrics.csv`. An evaluation adds a row too.")
    timings: bool = setting(False, "Logs the seconds spent in each input and learner piece.")
    info_keys: list[ColumnName] = setting(
        [], "Numbers in the `info` of an episode's last step, to log beside its return."
    )


class CheckpointSettings(Section):
    """`checkpoint`: how often to save, and how many checkpoints to keep."""

    every: PositiveInt | None = setting(50_000, "Steps between checkpoints; `null` turns this off.")
    seconds: PositiveFloat | None = setting(300, "Seconds between checkpoints; `null` turns this off.")
    keep: Annotated[int, Field(ge=2)] = setting(2, "How many are kept, at least 2.")


class ObjectiveSettings(Section):
    """`objective`: what a hyperparameter search optimises."""

    metric: Literal["final", "area", "steps_to_threshold"] = setting(
        "final", "`final`, `area` or `steps_to_threshold`."
    )
    threshold: float = setting(0.9, "The score that `steps_to_threshold` waits for.")


class PassMark(Section):
    """What the last evaluation of a tuned preset should reach."""

    success_rate: Share | None = None
    mean_return: float | None = None


class Settings(Section):
    """The whole config of one run."""

    seed: Seed = setting(..., "Seeds the weights, the exploration and every episode.")
    total_steps: NonNegativeInt = setting(..., "The length of the run. Every count of steps is summed over the envs.")
    n_envs: PositiveInt = setting(1, "The number of training envs.")
    workers: bool = setting(False, "Steps each env in a process of its own.")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = setting(
        "auto", "`cpu`, `cuda`, `cuda:N`, or `auto`, which takes a GPU only where an update has enough arithmetic."
    )
    threads: PositiveInt = setting(1, "Torch's threads. Weights depend on it, so it is never taken from the machine.")
    run_dir: str | None = setting(None, "The run's folder; `null` makes a new one under `runs/`.")
    init_from: str | None = setting(None, "A run whose best weights this one starts from.")
    tuning: str | None = setting(None, "The tuning file that applies, which sets this itself.")
    pass_mark: PassMark | None = setting(None, "The `success_rate` or `mean_return` that a preset should reach.")
    objective: ObjectiveSettings
    eval: EvalSettings
    log: LogSettings
    checkpoint: CheckpointSettings
    env: EnvSettings
    curriculum: Annotated[list[Stage], pydantic.BeforeValidator(lambda stages: stages or [])] = setting(
        [], "Stages to train on before the task itself."
    )
    callbacks: list[Target] = setting([], "SB3 callbacks, each with a `_target_`.")
    scene: dict[str, Any] | None = setting(
        None, "What the observation's columns mean: `auto`, `null` or a description."
    )
    planner: Literal["graph"] | None = setting(None, "`graph` leads to far goals by waypoints; `null` does not.")
    planning: PlanningSettings = PlanningSettings()
    buffer: BufferSettings
    algo: AlgoSettings
    policy: PolicySettings
    pipeline: PipelineSettings
    demos: DemoSettings = DemoSettings()
    offline: OfflineSettings = OfflineSettings()
    logger: LoggerSettings

    @property
    def on_policy(self) -> bool:
        """Whether the run learns from fresh rollouts, not from replay."""
        return BUFFERS[self.buffer.name].on_policy

    @property
    def charged_gamma(self) -> float | None:
        """The highest discount, by which early endings are charged. Hindsight needs none, since it charges itself."""
        gammas = self.algo.gamma, self.algo.options().get("final_gamma", 0)
        return None if BUFFERS[self.buffer.name].hindsight else max(gammas)

    @property
    def relabels_in_own_env(self) -> bool:
        """Whether hindsight needs an env beside those that train: a worker is slow to ask, and may lack some tasks."""
        return BUFFERS[self.buffer.name].hindsight and (self.workers or bool(self.env.task_names))

    @property
    def last_step(self) -> int:
        """Where the run's clock ends. It counts the offline updates, and then the env steps."""
        return self.offline.updates + self.total_steps

    def step_of(self, model: Any) -> int:
        """Where a model of this run stands on that clock."""
        return int(min(model._n_updates, self.offline.updates) + model.num_timesteps)

    @property
    def evaluation_seed(self) -> int:
        """The seed of the evaluation episodes."""
        return self.seed if self.eval.seed is None else self.eval.seed

    def require_within_limits(self) -> None:
        """Checks the limits that depend on several keys. A stored run is not held to them."""
        if not self.last_step:
            raise UsageError("total_steps is 0, so nothing would be learnt. Raise it, or set offline.updates.")
        if self.workers:
            limits.require_at_most(limits.MAX_WORKERS, "n_envs", self.n_envs, " with workers=true")
        if not self.on_policy:
            limits.require_at_most(limits.MAX_RETURN_STEPS, "algo.n_steps", self.algo.n_steps, " for replay")

    def as_config(self) -> dict[str, Any]:
        """Plain data for `config.yaml`. It leaves the folder's own name out, so that the folder can move."""
        only_if_set = self.model_dump(include={"buffer", "algo", "policy", "logger", "pass_mark"}, exclude_unset=True)
        return self.model_dump() | only_if_set | {"run_dir": None}
