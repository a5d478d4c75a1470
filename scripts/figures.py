"""Makes the manual's pictures with graphher's own commands: `python scripts/figures.py [NAME ...]`.

The runs are kept in runs/figures/ and reused, so delete that folder to train afresh. Each picture takes a minute or
two. docs/tower.gif is `graphher video` of `env=fetch_stack buffer=her`, at twice the speed.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from imageio_ffmpeg import get_ffmpeg_exe

from graphher_cli.cli.main import exit_status

ROOT = Path(__file__).parents[1]
DOCS, RUNS = ROOT / "docs", ROOT / "runs" / "figures"


def graphher(command: str, *paths: str) -> None:
    """Runs a command. Arguments that hold paths come apart, since those may have spaces."""
    if status := exit_status([*shlex.split(command), *paths]):
        sys.exit(status)


def curves() -> None:
    """The tutorial's figure, from its own env and its last two commands."""
    page, folder = (DOCS / "tutorial.md").read_text("utf-8"), RUNS / "tutorial"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "probe.py").write_text(re.findall(r"^# probe.py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[0], "utf-8")
    with contextlib.chdir(folder):
        for command in re.findall(r"^graphher (.*)", page.replace("\\\n", " "), re.MULTILINE)[-2:]:
            graphher(command)
    shutil.copy(next(folder.glob("report/figures/*_success.png")), DOCS / "curves.png")


def film(name: str, training: str, video: str) -> None:
    """Trains a run, and records it as docs/NAME.gif."""
    graphher(f"train {training}", f"run_dir={RUNS / name}")
    graphher("video", str(RUNS / name), *video.split(), f"out={DOCS / name}.gif")


def springs() -> None:
    """A policy that trained on 3 to 6 nodes, on 20."""
    film("springs", "env=spring_network buffer=her", "episodes=2 env.kwargs.n_nodes=20")


def push() -> None:
    """FetchPush, given by its id alone, in an episode that succeeds."""
    camera = "{distance:1.2,azimuth:150,elevation:-30,lookat:[1.3,0.75,0.5]}"
    view = f"env.kwargs.width=384 env.kwargs.height=288 env.kwargs.default_camera_config={camera}"
    film("push", "env.id=FetchPush-v4 buffer=her total_steps=8000", f"episodes=1 seed=1 {view}")


def arms() -> None:
    """Episodes in which three Meta-World policies succeed. `benchmarks/arms.py meta_world` trains them."""
    films = []
    for task in ("door-open", "shelf-place", "drawer-open"):
        (run,) = (ROOT / "runs" / "benchmarks" / "arms" / "whole" / task).glob("seed*/")
        view = "model=latest episodes=1 fps=50 env.kwargs.width=256 env.kwargs.height=192"
        graphher("video", str(run), *view.split(), f"out={RUNS / task}.mp4")
        films += ["-i", f"{RUNS / task}.mp4"]
    grid = "hstack=inputs=3,fps=12,split[a][b];[a]palettegen=96[p];[b][p]paletteuse=dither=none"
    subprocess.run(
        [get_ffmpeg_exe(), "-y", "-loglevel", "error", *films, "-lavfi", grid, DOCS / "arms.gif"], check=True
    )


FIGURES = {figure.__name__: figure for figure in (curves, springs, push, arms)}

if __name__ == "__main__":
    for name in sys.argv[1:] or FIGURES:
        FIGURES[name]()
