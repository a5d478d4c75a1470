"""Frames for the bundled tasks, drawn without OpenGL or a display."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from graphher_cli.errors import UsageError, suggest

INK, FAINT, BLUE, GREEN, ORANGE = "#30343f", "#c5c9d3", "#2f6fde", "#1e9e62", "#ee8722"
FRAME_SIZE = 384  # a multiple of 16, as video codecs want
_OVERSAMPLING = 2  # Pillow does not smooth edges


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
        self._pen.line([self._locate(start), self._locate(end)], colour, round(width * _OVERSAMPLING))

    def dot(self, point: ArrayLike, radius: float, colour: str, filled: bool = True) -> None:
        (x, y), size = self._locate(point), radius * _OVERSAMPLING
        box = (x - size, y - size, x + size, y + size)
        self._pen.ellipse(box, colour if filled else None, colour, 2 * _OVERSAMPLING)

    def frame(self) -> np.ndarray:
        return np.array(self._image.reduce(_OVERSAMPLING))


class DrawnEnv(gym.Env[Any, Any]):
    """An env that gets both render modes from its `draw`. It calls `show` after each reset and step."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None) -> None:
        modes = self.metadata["render_modes"]
        if render_mode is not None and render_mode not in modes:
            raise UsageError(f"Unknown render_mode '{render_mode}'. {suggest(render_mode, modes)}")
        self.render_mode = render_mode
        self._window: Any = None

    def draw(self) -> Canvas:
        raise NotImplementedError

    def render(self) -> Any:
        self.show()
        return self.draw().frame() if self.render_mode == "rgb_array" else None

    def show(self) -> None:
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
        if self._window is not None:
            from matplotlib import pyplot

            pyplot.close(self._window.figure)
            self._window = None
