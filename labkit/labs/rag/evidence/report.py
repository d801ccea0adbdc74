"""The figures and tables of a study in which a policy chooses its evidence."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd

from labkit.labs.rag.settings import Settings
from labkit.reports import charts
from labkit.reports.blocks import Block, Table, Text
from labkit.reports.canvas import new_figure
from labkit.reports.chart import Chart
from labkit.reports.results import Group, Results
from labkit.reports.text import mean_and_spread, number
from labkit.runs import StoredRun

_EXAMPLES = 4
_TEXT = ("item", "question", "gold", "answer", "chances")
_FATES = ("Right", "Lost in the search", "Lost in the choice", "Lost in the reading")


def _choosers(results: Results) -> list[Group]:
    """Return the finished groups whose policies chose among stored candidates."""
    return [group for group in results.groups if group.done and "chances" in group.done[0].items]


def setup(results: Results) -> Iterator[Text]:
    """Describe the candidates, and what their search is charged."""
    for text in dict.fromkeys(_candidates_text(group.done[0]) for group in _choosers(results)):
        yield Text(text)


def _candidates_text(run: StoredRun) -> str:
    s: Settings = run.settings
    basis = "its words" if s.pair_features == "words" else f"its words and {s.reranker}"
    return (
        f"The contexts are pooled into {run.needs['outcomes'].details['passages']:,} paragraphs, "
        f"in which each question gets up to {s.candidates} candidate pairs. Finding them and "
        f"choosing one by {basis} is charged {s.search_seconds:g} s. The reader is "
        f"{s.reader_function or s.reader}, in {s.reader_precision}, with a prompt of at most "
        f"{s.max_prompt_tokens} tokens."
    )


def gold(results: Results) -> dict[str, dict[str, object]]:
    """Return a reference row for `Report.table` with the scores of the gold paragraphs."""
    rows: dict[str, dict[str, object]] = {}
    for group in _choosers(results):
        items = group.done[0].items
        # A mean over only some of the questions could not be compared with the arms' means.
        if items["gold_f1"].notna().all():
            scores = {name: items[f"gold_{name}"].mean() for name in results.lab.metrics}
            if (row := {**group.point, **scores}) not in rows.values():
                rows[f"gold evidence for {group.label}"] = row
    return {"gold evidence (ceiling)": next(iter(rows.values()))} if len(rows) == 1 else rows


def curve(results: Results, metric: str) -> Chart | None:
    """Draw the learners' held-out score during training, with the other arms as levels."""
    learners = [run for run in results.runs if f"avg_{metric}" in run.eval_log]
    if not learners:
        return None
    label, settings = results.metrics[metric].label, learners[0].settings
    count = min(settings.curve_episodes, settings.eval_episodes)
    return charts.curves(
        results,
        f"avg_{metric}",
        label,
        f"{label} of each network's likeliest pair, on the first {count:,} questions that it is "
        "scored on. Dashed lines are the other arms on the same questions.",
        x_title="Training questions drawn",
        level=lambda run: run.items[metric].head(count).mean(),
        name=f"eval_{metric}",
    )


def fates(items: pd.DataFrame) -> "pd.Series[float]":
    """Return the shares of the questions that were answered exactly, or lost at each stage.

    A wrong answer is put down to the first stage that went wrong. Only questions with gold titles
    are counted.
    """
    known = items.dropna(subset="both_gold")
    stages = [known["em"] == 1, known["gold_offered"] < 1, known["both_gold"] < 1]
    fate = pd.Series(np.select(stages, _FATES[:3], _FATES[3]))
    return fate.value_counts(normalize=True).reindex(_FATES, fill_value=0.0)


def errors(results: Results) -> Iterator[Block]:
    """Show how each arm's wrong answers divide between search, choice and reading."""
    groups = [group for group in _choosers(results) if "both_gold" in group.done[0].items]
    if not groups:
        yield Text("Dividing the errors takes a finished policy and data with gold titles.")
        return
    figure, rows = new_figure("What became of the question", "Share of questions"), []
    for group in groups:
        shares = pd.DataFrame([fates(run.items) for run in group.done])
        charts.add_bars(figure, 0, group.label, results.colour(group.arm), shares)
        cells = {fate: mean_and_spread(s.mean(), s.std()) for fate, s in shares.items()}
        rows.append({"Arm": group.label, **cells})
    caption = (
        "A wrong answer was lost in the search if no candidate had the gold paragraphs, in the "
        "choice if one had them and another was taken, and in the reading if the reader was given "
        "them. Right means an exact match. Bars are the mean ± s.d. over seeds."
    )
    yield Chart("errors", caption, figure)
    colours = [results.colour(group.arm) for group in groups]
    yield Table(pd.DataFrame(rows), "The same shares as numbers", folded=True, colours=colours)


def generalisation(results: Results) -> Table | None:
    """Set each policy's scores on its training questions beside those that it is judged by."""
    groups, rows = _choosers(results), []
    for group in groups:
        row = {"Arm": group.label}
        for name in (name for name in ("f1", "both_gold") if name in results.metrics):
            label = results.metrics[name].label
            trained = pd.Series([run.details["train"].get(name) for run in group.done], dtype=float)
            for side, values in (("training", trained), ("held out", group.values(name))):
                row[f"{label}, {side}"] = mean_and_spread(values.mean(), values.std())
        rows.append(row)
    caption = (
        "A lead that appears only in training is memorised. The two sets of questions differ in "
        "difficulty, so compare within a column."
    )
    colours = [results.colour(group.arm) for group in groups]
    return Table(pd.DataFrame(rows), caption, colours=colours) if rows else None


def examples(results: Results) -> Iterator[Block]:
    """Show a few questions' candidates, the policy's chance of each, and the reader's answers."""
    groups = _choosers(results)
    if not groups:
        return
    group = next((g for g in groups if g.done[0].settings.method == "ppo"), groups[-1])
    run = group.done[0]
    items = run.table("items", text=_TEXT).head(_EXAMPLES)
    stored = run.needs["outcomes"].table("outcomes", text=("question",)).set_index("question")
    yield Text(f"These are the first {len(items)} questions of {group.label}, seed {run.seed}.")
    for item in items.to_dict("records"):
        row = stored.loc[item["question"]].to_dict()
        titles, answers, shares = (
            json.loads(row[name]) for name in ("titles", "answers", "gold_retrieved")
        )
        chances = json.loads(item["chances"])
        lines = [
            {
                "Candidate": " + ".join(titles[n]),
                "Gold pair": "yes" if shares[n] == 1 else "",
                "Chance": number(chances[n], 2),
                "Chosen": "yes" if n == item["action"] else "",
                "The reader's answer": answers[n][0],
            }
            for n in range(row["candidates"])
        ]
        yield Text(
            f"{item['question']} The gold answer is “{item['gold']}”, and the policy's is "
            f"“{item['answer']}”."
        )
        yield Table(
            pd.DataFrame(lines), "The candidates for that question, in the order of the search."
        )
