"""The two logs, through checkpoints, changes by other programs, and a success key that appears late."""

import copy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_runs import info, resume, rows, tiny, trained

from graphher_cli.envs.outcomes import SEEN_KEY, SuccessRule, outcome
from graphher_cli.errors import UsageError
from graphher_cli.runs.episode_log import EpisodeLog
from graphher_cli.runs.folder import RunFolder
from graphher_cli.runs.logs import CsvFile

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOG = Path("rows.csv")
WRITTEN = "step,loss\n1,0.25\n2,0.123456789012\n"
CHANGES = {
    "semicolons": ("step;loss\n1;0,25\n2;0,123456789012\n", "step\n"),
    "windows": ("\ufeff" + WRITTEN.replace("\n", "\r\n"), WRITTEN),
    "rounded": ("step,loss\n1,0.25\n2,0.1235\n", "step,loss\n1,0.25\n2,0.1235\n"),
    "sorted": ("step,loss\n2,0.123456789012\n1,0.25\n", WRITTEN),
    "shortened": ("step,loss\n1,0.25\n", "step,loss\n1,0.25\n"),
    "a total below": (WRITTEN + "sum,0.37\n", WRITTEN),
    "a column of notes": ("step,loss,note\n1,0.25,\n2,0.123456789012,odd\n", "step,loss\n1,0.25\n"),
}


@pytest.fixture
def warned():
    return []


@pytest.fixture
def log(warned):
    file = CsvFile(LOG, ["step"], warn=warned.append)
    file.append([{"step": 1, "loss": 0.25}, {"step": 2, "loss": 0.123456789012}])
    return file


def test_a_log_widens_for_new_keys_and_drops_what_came_after_a_checkpoint(log, warned):
    checksum = log.checksum
    log.append([{"step": 3, "late": 1}])
    assert LOG.read_text() == "step,loss,late\n1,0.25,\n2,0.123456789012,\n3,,1\n"
    LOG.write_bytes(LOG.read_bytes() + b"4,0.\0\0\xff")
    CsvFile(LOG, ["step"], 2, checksum, warn=warned.append).append([{"step": 3}])
    assert LOG.read_text() == WRITTEN + "3,\n"
    assert not warned


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_log_is_named_and_kept(log, warned, change):
    changed, recovered = CHANGES[change]
    for number in (1, 2):
        LOG.write_bytes(changed.encode())
        CsvFile(LOG, ["step"], 2, log.checksum, warn=warned.append)
        assert f"'rows.csv' has been changed, and is kept as 'rows.changed-{number}.csv'" in warned.pop()
        assert Path(f"rows.changed-{number}.csv").read_bytes() == changed.encode()
        assert LOG.read_text() == recovered


def test_a_log_that_is_changed_or_removed_while_the_run_trains_is_noticed(log, warned):
    changed, _ = CHANGES["windows"]
    LOG.write_bytes(changed.encode())
    log.append([{"step": 3}])
    assert (LOG.read_text(), Path("rows.changed-1.csv").read_bytes()) == (WRITTEN + "3,\n", changed.encode())
    LOG.unlink()
    log.append([{"step": 4}])
    assert LOG.read_text() == "step,loss\n4,\n"
    assert warned[1:] == ["'rows.csv' is missing. A new one goes on without its 3 rows."]


@pytest.mark.slow
def test_resuming_keeps_a_spreadsheets_copy_and_names_a_missing_log(capsys):
    run = trained("run", tiny("Scripted", "rollout", "a2c", "total_steps=40"))
    assert len(RunFolder(run).read_episodes()) == info(run)["outcomes"]["episodes"]
    changed = (run / "metrics.csv").read_text().replace(",", ";")
    (run / "metrics.csv").write_text(changed)
    (run / "episodes.csv").unlink()
    with pytest.raises(UsageError, match=r"episodes\.csv' is missing"):
        RunFolder(run).read_episodes()
    assert resume(run, "total_steps=80") == 0
    printed = capsys.readouterr().err
    assert "episodes.csv' is missing" in printed and "is kept as 'metrics.changed-1.csv'" in printed
    assert (run / "metrics.changed-1.csv").read_text() == changed
    assert rows(run, "metrics")[-1]["step"] == "80"


def episode(step, docked):
    """As a recorder reports it. Only an episode that docks shows the key."""
    flags = (True, False, True) if docked else ()
    return {"step": step, "env": 0, **outcome(1, 1.0, docked, *flags)} | ({SEEN_KEY: "is_success"} if docked else {})


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(
    docks=st.lists(st.sampled_from([False, False, True]), min_size=6, max_size=6).filter(any),
    saved=st.integers(0, 5),
    lost=st.integers(0, 5),
)
def test_a_late_key_changes_no_earlier_row_wherever_the_run_is_killed(tmp_path_factory, docks, saved, lost):
    sent = {}  # the first row of each step, which is all that W&B ever holds

    def play(log, steps):
        for step in steps:
            log.add_episodes([episode(step, docks[step])])
            row = log.close_interval(step, {})
            assert sent.setdefault(step, row) == row

    folder = tmp_path_factory.mktemp("late")
    killed = EpisodeLog(folder, SuccessRule())
    play(killed, range(saved))
    state = copy.deepcopy(killed.get_state())
    play(killed, range(saved, min(saved + lost, 6)))
    resumed = EpisodeLog(folder, SuccessRule(), state, warn=pytest.fail)
    play(resumed, range(saved, 6))

    for name, total in (("success", sum(docks)), ("failed", docks[docks.index(True) :].count(False))):
        assert resumed.totals[name] == total == sum(row.get(f"result/{name}", 0) for row in sent.values())
        assert total == sum(int(row[name] or 0) for row in rows(folder, "episodes"))
        assert total == sum(int(row[f"result/{name}"] or 0) for row in rows(folder, "metrics"))


def test_an_evaluation_may_show_the_key_first():
    log = EpisodeLog(Path(), SuccessRule())
    assert [one["failed"] for one in log.judge([episode(1, False), episode(1, True)])] == [1, 0]
    log.add_episodes([episode(2, False)])
    assert (log.success_key, log.totals["failed"], log.totals["success"]) == ("is_success", 1, 0)


def test_the_logs_of_stored_runs_do_not_count_as_changed():
    logs = [*FIXTURES.rglob("metrics.csv"), *FIXTURES.rglob("episodes.csv")]
    assert logs
    for stored in logs:
        LOG.write_bytes(stored.read_bytes())
        header, *lines = LOG.read_text().splitlines()
        CsvFile(LOG, header.split(","), rows_to_keep=len(lines), warn=pytest.fail)
        assert LOG.read_bytes() == stored.read_bytes()
