"""A run's risks by evaluated step, and its stability by checkpoint with what that means."""

from typing import Any

import numpy as np
import pandas as pd

from stablegd.report.words import number
from stablegd.stability.controls import MOST_REPLAYED, train_controls
from stablegd.training.trajectory import Trajectory, missing_parts

# The two places where runs are compared, in the order of a control's rows
PLACES = ("outputs", "weights")
CHANGES = ("neighbours", "rounding", "seed")


def risk_table(run: Trajectory[Any]) -> pd.DataFrame:
    table = pd.DataFrame({"step": run.evaluated_steps, "train_risk": run.train_risk})
    if run.held_out is not None:
        table = run.held_out.table()
    if run.test_risk is not None:
        table["test_risk"] = run.test_risk
    table["step_size"] = np.append(np.nan, run.step_sizes)[run.evaluated_steps]
    table.attrs["kind"] = "measured"
    return table


def stability_table(run: Trajectory[Any], *, train: bool = True) -> pd.DataFrame:
    """Return `Run.stability_table`. Without `train`, it holds only what is already measured."""
    repeatable = not missing_parts(run, to_train=True)
    if train and repeatable and "controls" not in run.later:
        run.later["controls"] = train_controls(run)
    controls = run.later.get("controls")
    squares = {"outputs_neighbours": run.mean_squared_output_distance}
    squares["weights_neighbours"] = run.mean_squared_distance
    if controls is not None:
        if controls.neighbour_outputs is not None:
            squares["outputs_neighbours"] = controls.neighbour_outputs
        for change, found in (("rounding", controls.rounding), ("seed", controls.seed)):
            if found is not None:
                squares |= {f"{place}_{change}": found[at] for at, place in enumerate(PLACES)}
    table = pd.DataFrame({"step": run.checkpoints})
    for name in (f"{place}_{change}" for place in PLACES for change in CHANGES):
        table[name] = np.nan if (values := squares.get(name)) is None else np.sqrt(values)
    table.attrs.update(kind="measured", notes=_notes(run, table, repeatable))
    return table


def _notes(run: Trajectory[Any], table: pd.DataFrame, repeatable: bool) -> list[str]:
    last, controls, notes = table.iloc[-1], run.later.get("controls"), list[str]()
    if run.neighbours is None:
        notes.append("The rows' effect is not measured, as the run has no neighbours.")
    if controls is None:
        remedy = " A loaded run has them if stability_table() preceded save()."
        return [*notes, f"The two controls were not trained.{'' if repeatable else remedy}"]
    for place in PLACES:
        rows, rounding, seed = (float(last[f"{place}_{change}"]) for change in CHANGES)
        if rows <= rounding:
            notes.append(
                f"At the last step, the left-out rows move the {place} no more than rounding does "
                f"({number(rows)} against {number(rounding)}), so that distance says nothing "
                "about them."
            )
        elif rows > rounding:
            note = (
                f"At the last step, the left-out rows move the {place} by {number(rows)}, and "
                f"rounding moves them by {number(rounding)}."
            )
            if 0 < seed < np.inf:
                note += f" The rows' effect is {number(rows / seed)} times that of another seed."
            notes.append(note)
    if controls.seed is None:
        notes.append(
            "The control with another seed does not apply: with no batches and no noise, every "
            "seed gives the same run."
        )
    if np.isinf(last).any():
        notes.append("A control diverged, so this run is on the edge of doing so.")
    count = len(run.recipe.problem.splits) - 1
    if controls.neighbour_outputs is not None and count > MOST_REPLAYED:
        notes.append(
            f"Outputs are compared for at most {MOST_REPLAYED} of the {count:,} neighbours, "
            "evenly spaced, and weights for all."
        )
    return notes
