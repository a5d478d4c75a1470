import csv
import math

import pytest

from graphher_cli.reports.formats import Table, score, short_number, to_csv, to_latex, with_interval
from graphher_cli.reports.statistics import Estimate


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (0.5123, "0.512"), (12345, "12.3k"), (999_999, "1M"), (math.nan, "-")]
)
def test_short_numbers(value, text):
    assert short_number(value) == text


def test_scores_keep_their_digits():
    assert [score(value) for value in (-0.0, 0.0042, -49.96, 12345.6)] == ["0.00", "0.0042", "-50.0", "12346"]


def test_what_was_not_reached_is_shown_as_a_bound():
    assert with_interval(Estimate(30, 10, math.inf), short_number, 99) == "30 [10, >99]"
    assert with_interval(Estimate(math.inf, math.inf, math.inf), short_number, 99) == ">99"


def test_csv_defuses_formulas_and_leaves_numbers():
    formulas = ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "-inf"]
    header, row = csv.reader(to_csv(Table(formulas, [[-1.5, "-2", math.nan, math.inf, 'a,"b"', 7]])).splitlines())
    assert header == [f"'{formula}" for formula in formulas]
    assert row == ["-1.5", "-2", "", "", 'a,"b"', "7"]


def test_latex_is_escaped():
    text = to_latex(Table(["a", "b"], [[r"[\x{y}_$&%#^~", ">-1"]]), ["50%"])
    assert r"{[\textbackslash{}x\{y\}\_\$\&\%\#\textasciicircum{}\textasciitilde{}}" in text
    assert r"& \textgreater{}$-$1 \\" in text
    assert r"50\%" in text
