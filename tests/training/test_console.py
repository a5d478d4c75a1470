"""What a run prints: results on stdout, and progress on stderr, as a bar only on a terminal."""

import contextlib
import os
import re
import termios
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_runs import info, tiny, trained

from graphher_cli.training import console


def test_without_a_terminal_there_are_a_summary_plain_lines_and_a_result(monkeypatch, capsys):
    monkeypatch.setattr(console, "PLAIN_LINE_SECONDS", 0)
    trained("run", tiny())
    printed = capsys.readouterr()
    summary = {line[:13].strip(): line[13:] for line in printed.err.splitlines()}
    assert summary["env"] == "toy_run_envs:Point-v0 × 2" and summary["folder"] == "run"
    assert "desired_goal (2)" in summary["observation"] and summary["action"] == "2"
    assert summary["algorithm"].startswith("DDPG") and summary["tuning"] == "any/her_ddpg_mlp"
    assert re.fullmatch(r"her, [\d.]+ MB when full", summary["buffer"])
    assert summary["updates"] == "0.2 per step, in batches of 8, after step 20" and "seeding" not in summary
    line = r"step 120 of 120: [\d,]+ steps/s, ETA 00:00, success \d+ failed \d+ truncated 14 terminated 0"
    assert re.search(line, printed.err) and "\r" not in printed.err
    assert re.fullmatch(
        r"Finished 120 steps .* success \d+%, .* over 2 episodes \(moved \d+%\)\. Run: run\n", printed.out
    )


def test_a_run_that_did_not_learn_ends_with_a_hint(capsys):
    trained("run", tiny(), "algo.learning_starts=1000")
    assert re.search(r"^hint: .*algo\.learning_starts", capsys.readouterr().err, re.MULTILINE)


def read_all(descriptor):
    chunks = []
    with contextlib.suppress(OSError):  # how a terminal says that its other end has closed
        while chunk := os.read(descriptor, 4096):
            chunks.append(chunk)
    return b"".join(chunks).decode()


@pytest.mark.parametrize(
    ("columns", "counts"),
    [(80, "succ {} fail {} trunc 16 term 0"), (130, "success {} failed {} truncated 16 terminated 0")],
)
def test_a_terminal_gets_a_bar_that_fits_with_all_four_counts(columns, counts, monkeypatch):
    monkeypatch.setattr(console, "BAR_SECONDS", 0)
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read_all, screen)
        with os.fdopen(terminal, "w", encoding="utf-8") as stderr, contextlib.redirect_stderr(stderr):
            outcomes = info(trained("run", tiny(), "algo.train_freq=2"))["outcomes"]
        bars = [line for line in re.split(r"[\r\n]", shown.result()) if "%|" in line]
    os.close(screen)
    assert len(bars) > 50 and max(map(len, bars)) <= columns
    assert re.match(r"100%\|.+\| 120 .* steps/s ETA 00:00", bars[-1])
    assert bars[-1].rstrip().endswith(counts.format(outcomes["success"], outcomes["failed"]))
