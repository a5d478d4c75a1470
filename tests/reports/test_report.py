import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.text import Text

from graphher_cli.cli.main import exit_status
from graphher_cli.errors import UsageError
from graphher_cli.reports import drawing, figures
from graphher_cli.reports.grouping import group_runs
from graphher_cli.reports.reading import read_runs
from graphher_cli.reports.report import write_report
from graphher_cli.reports.summary import summarise

MARKUP = "=<script>$\\frac$\x1b[2J\n漢"


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.fixture
def undrawn(monkeypatch):
    """Builds the figures but skips the slow rendering. It gives them by file name."""
    saved = {}

    def save(figure, stem):
        saved[stem.name] = figure
        stem.with_suffix(".png").touch()
        return stem.with_suffix(".png")

    monkeypatch.setattr(drawing, "save", save)
    return saved


def texts(figure):
    return [" ".join(text.get_text().split()) for text in figure.findobj(Text)]


@pytest.mark.slow
def test_a_report_on_a_messy_sweep_with_markup_in_its_settings(make_run, root, tmp_path):
    env = {"name": f"../{MARKUP}"}
    make_run("a", [0, 1, 1], env=env)
    make_run("b", [0, 0.5, 0.75], env=env)
    make_run("c", [], env=env, status="running")
    make_run("=d", [0, 0, 0.25], env=env, buffer={"name": MARKUP})
    make_run("e", [0], env=env, buffer={"name": MARKUP}, status="failed", record={"error": MARKUP})
    make_run("f", record={"format_version": 99})
    out = tmp_path / "new" / "report"

    text = write_report([root], out)

    assert re.search(r"buffer=her \* +3 +0.88 \[0.75, 1.00\] .* 1/3 +200 \[200, >300\]", text)
    assert all(words in text for words in ("1 running", "1 failed", "Unreadable: f"))
    assert "\x1b" not in text
    other, her = rows(out / "summary.csv")
    assert (her["success"], her["steps_to_threshold"], her["episodes"]) == ("0.875", "200", "60")
    assert (other["steps_to_threshold"], other["steps_watched"]) == ("", "300")
    assert other["config.buffer.name"].startswith("'=")
    assert sorted(row["run"] for row in rows(out / "runs.csv")) == ["'=d", *"abcef"]
    assert [row["probability"] for row in rows(out / "comparisons.csv")] == ["1", "1"]
    assert r"\frac" not in (out / "summary.tex").read_text(encoding="utf-8")
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(?!#)(.{10})', page) == ["data:image"] * 6
    pdfs = list((out / "figures").glob("*.pdf"))
    assert len(pdfs) == 6
    for pdf in pdfs:
        assert b"/Type3" not in pdf.read_bytes()
        assert pdf.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_envs_get_their_own_figures_and_are_not_compared(make_run, root, tmp_path, undrawn):
    make_run("a", [0.5], env={"name": "a b"}, signal=False, evaluated=False)
    make_run("b", env={"name": "a_b"}, signal=False)
    make_run("c", [], env={"name": "c"}, status="running")
    text = write_report([root], tmp_path)
    assert "Success" not in text
    assert rows(tmp_path / "comparisons.csv") == []
    assert [row["score_source"] for row in rows(tmp_path / "summary.csv")][:2] == ["training", "evaluation"]
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {
        f"{env}_{kind}" for env in ("a_b", "a_b_2") for kind in ("return", "outcomes", "final")
    }


def test_of_many_groups_the_best_are_named_and_all_are_drawn(make_run, root):
    for index in range(12):
        make_run(str(index), [0, index / 20], n_envs=index)
    summaries = [summarise(group, 0.9) for group in group_runs(read_runs([root]))["bit_flip"]]
    colours = drawing.choose_colours(summaries, [summary.label for summary in summaries])
    figure = figures.learning_curves(summaries, colours, "return", 0.9)
    assert len(figure.axes[0].lines) == 12
    assert [text.get_text() for text in figure.legends[0].texts] == [
        *(f"n_envs={index} (n=1)" for index in range(4, 12)),
        "4 lower-ranked groups",
    ]


@pytest.mark.slow
def test_unlabelled_differences_are_noted_by_every_table_and_figure(make_run, root, tmp_path, undrawn):
    make_run("a", algo={"name": "dqn", "gamma": 0.9})
    make_run("b", algo={"name": "dqn", "gamma": 0.98}, buffer={"name": "replay"})
    note = "These groups also differ in algo.gamma."
    assert note in write_report([root], tmp_path)
    assert all(note in (tmp_path / name).read_text("utf-8") for name in ("summary.tex", "report.html"))
    assert rows(tmp_path / "summary.csv")[0]["unlabelled_differences"] == "algo.gamma"
    assert [note in texts(figure) for figure in undrawn.values()] == [True] * 6


def test_losses_and_hindsight_shares_are_drawn_and_diagnosed(make_run, root, tmp_path, undrawn):
    for name in "ab":
        (make_run(name) / "metrics.csv").write_text(
            "step,result/episodes,eval/success_rate,train/critic_loss,her/unmoved_episode_share\n"
            "100,10,,,1\n200,10,,4,1\n300,10,0,2,1\n"
        )
    hint = "buffer=her algo=dqn, 2 of 2 runs (first: a): The achieved goal never moved"
    assert f"hint: {hint}" in write_report([root], tmp_path)
    assert hint in (tmp_path / "report.html").read_text("utf-8")
    assert rows(tmp_path / "runs.csv")[0]["findings"] == "goal_unmoved"
    panels = {axes.get_title("left"): axes.lines[0].get_xydata().tolist() for axes in undrawn["bit_flip_losses"].axes}
    assert panels == {
        "Critic loss": [[200, 4], [300, 2]],
        "Episodes with the goal unmoved": [[100, 1], [200, 1], [300, 1]],
    }


def test_success_at_any_step_is_reported_for_the_runs_that_logged_it(make_run, root, tmp_path, undrawn):
    make_run("old", n_envs=1)
    log = "step,result/episodes,eval/success_rate,eval/success_any_step\n100,10,0,0.25\n300,20,0.5,0.75\n"
    (make_run("new", n_envs=2) / "metrics.csv").write_text(log)
    text = write_report([root], tmp_path)
    assert re.search(r"Success +At any step .*\n.*\nn_envs=1 +1 +1.00 +- .*\nn_envs=2 +1 +0.50 +0.75 ", text)
    for name in ("summary.csv", "runs.csv"):
        assert [row["eval/success_any_step"] for row in rows(tmp_path / name)] == ["", "0.75"]
    assert undrawn["bit_flip_further"].axes[0].lines[0].get_ydata().tolist() == [0.25, 0.75]


def test_only_an_earlier_reports_files_are_overwritten(make_run, root, tmp_path, undrawn):
    make_run("a", [], status="running")
    for name in ("summary.csv", "summary.tex", "figures/bit_flip_success.png"):
        mine = tmp_path / name.replace("/", "_") / name
        mine.parent.mkdir(parents=True)
        mine.write_text("mine")
        with pytest.raises(UsageError, match="would overwrite"):
            write_report([root], tmp_path / name.replace("/", "_"))
        assert mine.read_text() == "mine"
    assert write_report([root], tmp_path / "new") == write_report([root], tmp_path / "new")


def test_a_users_title_and_labels_stay_text(make_run, undrawn, capsys):
    make_run("a")
    make_run("b", buffer={"name": "replay"})
    Path("names.yaml").write_text("bit_flip: $5 & <b>\nbuffer=her: _50% $x$\nbuffer=replay: 1.10\n")
    assert exit_status(["report", "runs", "labels=names.yaml", "title=<i>{A} & B" + "!" * 300]) == 0
    assert re.search(r"^\$5 & <b>\n(.*\n){2}_50% \$x\$ .*\n1\.10 ", capsys.readouterr().out)
    page = Path("report/report.html").read_text("utf-8")
    assert "<h1>&lt;i&gt;{A} &amp; B!" in page and "<h2>$5 &amp; &lt;b&gt;</h2>" in page
    assert r"{\_50\% \$x\$}" in Path("report/summary.tex").read_text("utf-8")
    figure = undrawn["bit_flip_success"]
    assert {"$5 & <b>", "_50% $x$ (n=1)", "1.10 (n=1)"} <= set(texts(figure))
    assert not any(text.get_parse_math() for text in (*figure.texts, *figure.legends[0].texts))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("buffer=hr: Ours", "Did you mean 'buffer=her'"),
        ("buffer=her: buffer=replay", "two groups of one env"),
        ("buffer=her:", "an empty name"),
        ("buffer=her: [ours]", "must hold lines"),
        ("a: b: c", "not valid YAML"),
        (None, "Cannot read"),
    ],
)
def test_bad_labels_are_refused_before_anything_is_written(make_run, capsys, text, message):
    make_run("a")
    make_run("b", buffer={"name": "replay"})
    if text:
        Path("names.yaml").write_text(text)
    assert exit_status(["report", "runs", "labels=names.yaml"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("report").exists()


@pytest.mark.parametrize("threshold", [0, 90, float("nan"), "high", True])
def test_a_threshold_that_is_no_rate_is_refused(root, tmp_path, threshold):
    with pytest.raises(UsageError, match="not a success rate"):
        write_report([root], tmp_path, threshold)


def test_an_output_path_that_is_a_file_is_refused(make_run):
    run = make_run("a")
    with pytest.raises(UsageError, match="out=DIR"):
        write_report([run], run / "run.json")


@pytest.mark.slow
def test_reporting_imports_no_training_stack():
    code = "import sys, graphher_cli.cli.report; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "hydra", "gymnasium", "scipy", "matplotlib.pyplot"} & set(modules.split())
