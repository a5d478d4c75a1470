import numpy as np
import pytest

from graphher_cli.errors import UsageError
from graphher_cli.reports.curves import evaluation_series
from graphher_cli.reports.reading import read_runs


def append(folder, text):
    with (folder / "metrics.csv").open("a") as file:
        file.write(text)


def test_runs_are_found_at_any_depth_and_count_once(make_run, root):
    first = make_run("a, b=1")
    make_run("deep/er/0")
    (root / "link").symlink_to(first)
    (root / "deep" / "loop").symlink_to(root)
    runs = read_runs([root, first, root / "deep" / ".."])
    assert [run.name for run in runs] == ["a, b=1", "deep/er/0"]


def test_a_half_written_line_is_ignored_even_if_it_has_every_cell(make_run, root):
    append(make_run("a", status="running"), "0,400,40,10,1,9,7,3,0,0.")
    (run,) = read_runs([root])
    assert run.metrics["step"].tolist() == [100, 200, 300]
    assert not run.notes


@pytest.mark.parametrize("text", ["", "ste", "step,eval/return\n", None])
def test_a_run_without_rows_is_kept(make_run, root, text):
    path = make_run("a", status="running") / "metrics.csv"
    path.unlink() if text is None else path.write_text(text)
    (run,) = read_runs([root])
    assert (run.status, len(run.metrics["step"])) == ("running", 0)


def test_damage_is_noted(make_run, root):
    append(make_run("a"), "1,2\ninf,400,40,10,1,9,7,3,0,1\n0,500,50,10,1,9,7,3,oops,1\n")
    (run,) = read_runs([root])
    assert [note[-1] for note in run.notes] == ["2", "1"]
    assert np.isnan(run.metrics["eval/return"][-1])


def test_rows_after_a_rewind_replace_the_earlier_ones(make_run, root):
    append(make_run("a"), "0,250,40,10,1,9,7,3,0,1\n")
    assert read_runs([root])[0].metrics["step"].tolist() == [100, 200, 250]


@pytest.mark.parametrize(("step", "expected"), [(300, [0, 0.5, 1]), (310, [0, 0.5, 1, 0.25])])
def test_the_last_evaluation_counts_once(make_run, root, step, expected):
    make_run("a", record={"last_eval": {"step": step, "success_rate": 0.25, "return": 0}})
    assert evaluation_series(read_runs([root])[0], "success").values.tolist() == expected


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("run.json", '{"format_version": 99}', "Upgrade graphher"),
        ("run.json", '{"format_version": 1, "status": "odd", "steps": 1}', "known status"),
        ("run.json", "{}", "needs a format_version"),
        ("run.json", "[]", "is damaged"),
        ("run.json", "{", "run.json"),
        ("config.yaml", "a: !!python/name:os.getcwd", "config.yaml"),
        ("config.yaml", "&a {b: *a}", "config.yaml"),
        ("metrics.csv", "a,b\n1,2\n", "no 'step' column"),
    ],
)
def test_an_unreadable_run_is_kept_with_its_reason(make_run, root, file, text, reason):
    broken = make_run("a")
    make_run("b")
    (broken / file).write_text(text)
    runs = read_runs([root])
    assert [run.status for run in runs] == ["unreadable", "finished"]
    assert reason in runs[0].notes[0]
    with pytest.raises(UsageError, match=reason):
        read_runs([broken])


def test_a_spreadsheets_copy_is_read_as_the_clean_file_or_refused(make_run, root):
    path = make_run("a") / "metrics.csv"
    (clean,), lines = read_runs([root]), path.read_text().splitlines()
    quoted = ['"' + line.replace(",", '","') + '"' for line in lines]
    path.write_bytes("\r\n".join([*quoted, "," * 9]).encode("utf-8-sig"))
    (copy,) = read_runs([root])
    np.testing.assert_equal(copy.metrics, clean.metrics)
    assert not copy.notes
    path.write_text("\n".join(lines).replace(",", ";").replace(".", ","))
    with pytest.raises(UsageError, match=r"a: 'metrics.csv' has no 'step' column.* commas between"):
        read_runs([root])


def test_a_finished_run_whose_log_lacks_rows_is_noted(make_run, root):
    make_run("a", record={"outcomes": {"episodes": 50}})
    assert read_runs([root])[0].notes == ["metrics.csv lacks 20 of the run's episodes"]


def test_wrong_folders_are_refused(tmp_path):
    for folders, message in (([], "No folder"), ([tmp_path / "x"], "not a folder"), ([tmp_path], "No run")):
        with pytest.raises(UsageError, match=message):
            read_runs(folders)
