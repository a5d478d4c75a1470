"""What the bundled tasks share: their size setting, per-node actions, and frames that need no OpenGL or display."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from graphher_cli.errors import UsageError, suggest

INK, FAINT, BLUE, GREEN, ORANGE = "#30343f", "#c5c9d3", "#2f6fde", "#1e9e62", "#ee8722"
FRAME_SIZE = 384  # a multiple of 16, as video codecs want
_OVERSAMPLING = 2  # Pillow does not smooth edges, so frames are drawn larger and then reduced


def node_range(
    n_nodes: int | Sequence[int], limit: int = 100_000, name: str = "n_nodes", least: int = 2
) -> tuple[int, int]:
    """The smallest and the largest graph size that `n_nodes` allows. Errors call that setting `name`."""
    bounds: list[Any] = list(n_nodes) if isinstance(n_nodes, Sequence) else [n_nodes, n_nodes]
    if len(bounds) != 2 or not all(isinstance(n, Integral) for n in bounds) or not least <= bounds[0] <= bounds[1]:
        raise UsageError(f"{name} is {n_nodes!r}. Give an integer of at least {least}, or a [low, high] pair.")
    if bounds[1] > limit:
        raise UsageError(f"{name} is {n_nodes!r}, but this task builds at most {limit:,} nodes. Lower it.")
    return int(bounds[0]), int(bounds[1])


def both_ways(pairs: np.ndarray) -> np.ndarray:
    """`(m, 2)` pairs as `(2m, 2)` links: the pairs, then their reverses."""
    return np.concatenate([pairs, pairs[:, ::-1]])


def per_node_action(action: Any, count: int, width: int) -> np.ndarray:
    """The action as `(count, width)` values in [-1, 1].

    A Sequence space holds every length, so missing rows count as zero and spare rows are ignored.
    """
    rows = np.asarray(action, dtype=np.float64)
    if rows.ndim != 2 or rows.shape[1] != width:
        raise UsageError(f"The action has shape {rows.shape}. Give a row per node: ({count}, {width}).")
    if len(rows) < count:
        rows = np.pad(rows, ((0, count - len(rows)), (0, 0)))
    return rows[:count].clip(-1.0, 1.0)


class Canvas:
    """A square picture of the plane within `reach` of `centre`, y up. Sizes are in frame pixels."""

    def __init__(self, centre: ArrayLike = (0.0, 0.0), reach: float = 0.6) -> None:
        from PIL import Image, ImageDraw

        self._image = Image.new("RGB", (FRAME_SIZE * _OVERSAMPLING,) * 2, "white")
        self._pen = ImageDraw.Draw(self._image)
        self._centre = np.asarray(centre)
        self.pixels_per_unit = FRAME_SIZE / (2 * reach)

    def _locate(self, point: ArrayLike) -> tuple[float, float]:
        x, y = (np.asarray(point) - self._centre) * self.pixels_per_unit
        return (FRAME_SIZE / 2 + x) * _OVERSAMPLING, (FRAME_SIZE / 2 - y) * _OVERSAMPLING

    def line(self, start: ArrayLike, end: ArrayLike, colour: str, width: float = 1.5) -> None:
        """Draws a line between two points of the plane."""
        self._pen.line([self._locate(start), self._locate(end)], colour, round(width * _OVERSAMPLING))

    def dot(self, point: ArrayLike, radius: float, colour: str, filled: bool = True) -> None:
        """Draws a disc, or a ring if it is not `filled`."""
        x, y = self._locate(point)
        size = radius * _OVERSAMPLING
        box = (x - size, y - size, x + size, y + size)
        self._pen.ellipse(box, colour if filled else None, colour, 2 * _OVERSAMPLING)

    def frame(self) -> np.ndarray:
        """Returns the picture as a (height, width, 3) array."""
        return np.array(self._image.reduce(_OVERSAMPLING))


class DrawnEnv(gym.Env[Any, Any]):
    """An env that gets both render modes from its `draw`. Subclasses call `show` after each reset and step."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None) -> None:
        modes = self.metadata["render_modes"]
        if render_mode is not None and render_mode not in modes:
            raise UsageError(f"Unknown render_mode '{render_mode}'. {suggest(render_mode, modes)}")
        self.render_mode = render_mode
        self._window: Any = None

    def draw(self) -> Canvas:
        """Draws the current state."""
        raise NotImplementedError

    def render(self) -> Any:
        """Returns a frame in `rgb_array` mode, and updates the window in `human` mode."""
        self.show()
        return self.draw().frame() if self.render_mode == "rgb_array" else None

    def show(self) -> None:
        """Updates the window, in `human` mode only."""
        if self.render_mode != "human":
            return
        from matplotlib import pyplot

        frame = self.draw().frame()
        if self._window is None:
            figure = pyplot.figure(type(self).__name__, figsize=(FRAME_SIZE / 100,) * 2, dpi=100)
            self._window = figure.figimage(frame)
        self._window.set_data(frame)
        pyplot.pause(1 / self.metadata["render_fps"])

    def close(self) -> None:
        """Closes the window, if one is open."""
        if self._window is not None:
            from matplotlib import pyplot

            pyplot.close(self._window.figure)
            self._window = None
