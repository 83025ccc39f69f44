"""`verify`, every family of checks, and the parts that they rely on."""

import itertools

import numpy as np
import pytest
from oracles import network

import stablegd as sg
from stablegd.models.losses import as_loss
from stablegd.theory.checking import Case, Family, Statement, draw_cases, judge
from stablegd.theory.exact import EveryRun, Problem
from stablegd.theory.verify import COUNTEREXAMPLES, FAMILIES
from stablegd.theory.weak.checks import networks


@pytest.mark.parametrize("trained", ["first", "both"])
def test_counts_give_the_expectations_of_all_ordered_samples(trained):
    net, n, rng = network(2, 4, trained=trained), 3, np.random.default_rng(0)
    X, y, chances = rng.normal(size=(3, 2)), rng.normal(size=3), np.array([0.2, 0.3, 0.5])
    every = EveryRun(Problem(net, as_loss("log_cosh"), X, y, chances), n, 0.3, 4)
    runs = {
        rows: sg.train(net, X[list(rows)], y[list(rows)], "log_cosh", 0.3, 4)
        for rows in itertools.product(range(3), repeat=n)
    }
    risk = stability = 0.0
    for rows, run in runs.items():
        risk += chances[list(rows)].prod() * run.train_risk
        for new in range(3):
            move = run.model.parameters - runs[new, *rows[1:]].model.parameters
            stability += chances[[new, *rows]].prod() * move @ move
    np.testing.assert_allclose(every.expected(every.train_risk), risk, rtol=1e-12)
    before, after, weights = every.replace_one()
    moves = every.parameters[-1, before] - every.parameters[-1, after]
    assert weights @ np.square(moves).sum(axis=1) == pytest.approx(stability, rel=1e-10)


@pytest.mark.parametrize(
    "case", [Case(np.nan, 1), Case(1, np.nan), Case(1, 0), Case([0, 2], 1), Case.equal(-1, -1.1)]
)
def test_a_broken_case_is_a_violation(case):
    assert judge(Statement("a", "b", "c"), [case, Case(0, 1)]).violations == 1


def test_a_probabilistic_statement_is_judged_by_its_failure_rate():
    statement = Statement("a", "b", "c", failure_probability=0.05)
    assert not judge(statement, [Case(2, 1)] * 12 + [Case(0, 1)] * 188).violations
    assert judge(statement, [Case(2, 1)] * 30 + [Case(0, 1)] * 170).violations


def test_short_runs_and_unmet_hypotheses_do_not_count():
    statements = [Statement(name, "b", "c") for name in ("short", "never")]
    family = Family(statements, lambda generator, long: {"short": Case(0, 1, steps=4)})
    assert draw_cases(family, 3, long=True, seed=0) == {"short": [], "never": []}
    assert len(draw_cases(family, 3, long=False, seed=0)["short"]) == 3


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.statements[0].name)
def test_each_statement_holds_on_cases_with_a_left_side(family):
    """This cannot show that a loose formula is right. test_formulas.py does that."""
    for_networks = family in networks.FAMILIES or "Assumption" in family.statements[0].source
    count = 15 if for_networks or "the set W" in family.statements[0].source else 6
    short, long = (draw_cases(family, count, long, seed=0) for long in (False, True))
    for statement in family.statements:
        result = judge(statement, short[statement.name] + long[statement.name])
        assert (result.cases, result.violations) == (2 * count, 0), result
        assert result.long_cases is None or result.long_cases >= count, result
        assert 0 < result.tightest_ratio <= 1, result


@pytest.mark.parametrize("build", COUNTEREXAMPLES)
def test_each_counterexample_is_reproduced(build):
    assert build().reproduced


def test_verify_returns_the_chosen_checks_and_their_counterexamples():
    calls = []
    found = sg.verify(
        cases=2, only="2021, lemma 8", n_jobs=1, progress=lambda *call: calls.append(call)
    )
    names = ["remainder_identity", "remainder_bound", "remainder_bound_both_layers"]
    assert [(check.statement.name, check.cases) for check in found.checks] == [
        (n, 2) for n in names
    ]
    assert [example.source[-9:] for example in found.counterexamples] == [" identity", "the bound"]
    assert (found.passed, calls) == (True, [(1, 2), (2, 2)])
    assert "3 statements in 2 cases. No violation" in repr(found)


@pytest.mark.parametrize(
    "bad", [{"cases": 1}, {"cases": 2.5}, {"seed": -1}, {"n_jobs": 0}, {"only": 3}, {"only": "?"}]
)
def test_verify_refuses_bad_arguments(bad):
    with pytest.raises(sg.InputError, match=f"{next(iter(bad))} is|No check has"):
        sg.verify(**bad)
