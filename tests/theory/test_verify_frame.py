"""The parts that every check relies on."""

import itertools

import numpy as np
import pytest
from oracles import network

import stablegd as sg
from stablegd.models.losses import as_loss
from stablegd.theory.checking.exact import EveryRun, Population
from stablegd.theory.checking.judge import draw_cases, judge
from stablegd.theory.checking.statement import Case, Family, Statement


@pytest.mark.parametrize("trained", ["first", "both"])
def test_counts_give_the_expectations_of_all_ordered_samples(trained):
    net, n, rng = network(2, 4, trained=trained), 3, np.random.default_rng(0)
    X, y, chances = rng.normal(size=(3, 2)), rng.normal(size=3), np.array([0.2, 0.3, 0.5])
    every = EveryRun(net, as_loss("log_cosh"), Population(X, y, chances), n, np.full(4, 0.3))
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
