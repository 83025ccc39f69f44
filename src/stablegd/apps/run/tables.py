"""A run's risks by evaluated step, and its stability by checkpoint with what that means."""

from typing import Any

import numpy as np
import pandas as pd

from stablegd.apps.report.words import number
from stablegd.stability.controls import MOST_REPLAYED, Controls, train_controls
from stablegd.training.run import Run

# The two places where runs are compared, in the order of a control's rows
PLACES = ("outputs", "weights")
CHANGES = ("neighbours", "rounding", "seed")


def risk_table(run: Run[Any]) -> pd.DataFrame:
    """Return `Run.table`."""
    columns = {
        "step": run.evaluated_steps,
        "train_risk": run.train_risk,
        "held_out_risk": run.held_out_risk,
        "gap": run.gap,
        "test_risk": run.test_risk,
        "step_size": np.append(np.nan, run.step_sizes)[run.evaluated_steps],
    }
    table = pd.DataFrame({name: values for name, values in columns.items() if values is not None})
    table.attrs["kind"] = "measured"
    return table


def known_controls(run: Run[Any]) -> Controls | None:
    """Return the controls if they have been trained."""
    controls: Controls | None = run._memo.get("controls")
    return controls


def stability_table(run: Run[Any], *, train: bool = True) -> pd.DataFrame:
    """Return `Run.stability_table`. Without `train`, it holds only what is already measured."""
    repeatable = run.algorithm is not None and (run._loaded is None or run._loaded.repeatable)
    if train and repeatable and known_controls(run) is None:
        run._memo["controls"] = train_controls(run)
    controls = known_controls(run)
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


def _notes(run: Run[Any], table: pd.DataFrame, repeatable: bool) -> list[str]:
    last, controls, notes = table.iloc[-1], known_controls(run), list[str]()
    if run.neighbours is None:
        notes.append("The rows' effect is not measured, as the run has no neighbours.")
    if controls is None:
        remedy = (
            "" if repeatable else " A loaded run has them if stability_table() preceded save()."
        )
        return [*notes, f"The two controls were not trained.{remedy}"]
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
    if controls.neighbour_outputs is not None and run.neighbours is not None:
        count = len(run.neighbours.left_out(run.X, run.y.reshape(len(run.X), -1)))
        if count > MOST_REPLAYED:
            notes.append(
                f"Outputs are compared for at most {MOST_REPLAYED} of the {count:,} neighbours, "
                "evenly spaced, and weights for all."
            )
    return notes
