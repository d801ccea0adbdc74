"""`Report`: the standard sections of a study's notebook, computed from its results."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from labkit.reports import charts, claims, folder, opening, tables, tuning
from labkit.reports.blocks import Alert, Block, Bullets, Code, Media, Table, Text
from labkit.reports.chart import Chart
from labkit.reports.command import command
from labkit.reports.design import design_tables, differences_table, own_code
from labkit.reports.findings import Finding, family_size, in_brief, leads, sentences
from labkit.reports.results import Results
from labkit.reports.text import counted, duration, listed, setting_text


class Report:
    """Each method displays its section. Notebooks call them in the order below."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._tabled: list[str] = []
        self._numbers: dict[str, dict[str, int]] = {"Figure": {}, "Table": {}}
        self._opened_with: list[tuple[str, str]] = []  # The first figure draws these comparisons.
        self._stand_ins: list[Block] = []

    def overview(self, lead: str | None = None) -> None:
        """Show what a reader must know first: the answer, its figure, and how far to trust it.

        `lead` opens the answer, for a question that no single claim answers, such as a ranking.
        """
        results = self._results
        folder.update_card(results, lead=lead)
        alerts = results.notices() + list(results.info.notices)
        judged = claims.judge_claims(results)
        compared = [] if judged else opening.comparisons(results)
        card = {
            "lead": lead,
            "answers": claims.answers(results),
            "effects": opening.effects(results, compared),
            "headline": folder.headline(results),
            "small_print": opening.small_print(results),
        }
        self._stand_ins, self._opened_with = [], []
        self._numbers = {"Figure": {}, "Table": {}}
        stand_ins = opening.stand_ins(results)
        found = list(stand_ins) if isinstance(stand_ins, Iterable) else [stand_ins]
        self.show(opening.answer_block(card), *found)
        self._stand_ins = list(filter(None, found))
        alerts += [warning for search in results.searches for warning in search.warnings()]
        if len(results.done) < len(results.rows):
            alerts.insert(
                0,
                f"Partial report: {len(results.done)} of {len(results.rows)} runs are done, and "
                "means and findings use only those. Run the study again to carry on.",
            )
        alerts += _unlike_hardware(results) + opening.run_warnings(results)
        self.show(*map(Alert, alerts))
        if judged:
            self._draw_claims(judged)
        else:
            self._draw_comparisons(compared, exploratory=bool(results.info.claims))
        self.show(
            opening.beside_the_source(results, bool(self._stand_ins)), opening.names_table(results)
        )
        self.show(tables.troubles_table(results), *map(Text, results.info.notes))
        self.show(*map(Code, results.messages))

    def differences(self) -> None:
        """Show the settings in which the arms differ, side by side."""
        table = differences_table(self._results)
        self.show(table or Text("These runs differ in no setting that they depend on."))
        self.show(own_code(self._results))

    def design(self) -> None:
        """Show the arms, grid, seeds and resolved settings."""
        results = self._results
        seeds = list(dict.fromkeys(str(run.seed) for run in results.runs))
        sizes = [counted(len(results.info.arms), "arm")]
        for axis in results.axes:
            values = dict.fromkeys(
                setting_text(r.point[axis]) for r in results.rows if axis in r.point
            )
            sizes.append(f"{axis} ({', '.join(values)})")
        if any(claim.looks for claim in results.info.claims):
            sizes.append(f"seeds added as the claims needed them ({len(seeds)} in all)")
        else:
            sizes.append(f"{counted(len(seeds), 'seed')} ({', '.join(seeds)})")
        if "study" in results.axes:  # A summary's axes are those of different studies.
            studies = listed(list(dict.fromkeys(row.point["study"] for row in results.rows)))
            text = f"The runs of {studies}, at the {results.info.scale} scale."
            summary, shared = design_tables(results)
            self.show(
                Text(text), dataclasses.replace(summary, caption="The arms", folded=True), shared
            )
            return
        baseline = f" The baseline is {results.info.arms[0]}." if len(results.info.arms) > 1 else ""
        text = f"{' × '.join(sizes)}, at the {results.info.scale} scale.{baseline}"
        self.show(Text(text), *design_tables(results), own_code(results))

    def show(self, *blocks: Block | Iterable[Block] | None) -> None:
        """Display charts, tables, text or media, passing over None. Charts go to figures/ too."""
        from IPython.display import display

        for block in blocks:
            if isinstance(block, Iterable):
                self.show(*block)
            elif block is not None and block not in self._stand_ins:  # `overview` named those.
                block = self._captioned(block)
                if isinstance(block, Chart):
                    block.save(self._results.info.folder / "figures")
                    if block.figure.data:
                        self._results.shown[block.name] = block.figure
                if self._results.screen:
                    self._results.screen.display(block.bundle())
                else:
                    display(block.bundle(), raw=True)

    def _captioned(self, block: Block) -> Block:
        """Number a figure or table, and label its arms. One shown again keeps its number."""
        if isinstance(block, Table):
            if list(block.frame.columns).count("Arm") == 1:
                arms = block.frame["Arm"].map(
                    lambda arm: self._results.info.about.heading(str(arm))
                )
                block = dataclasses.replace(block, frame=block.frame.assign(Arm=arms))
            kind, key = "Table", block.frame.to_csv()
        elif isinstance(block, Media):
            kind, key = "Figure", str(block.path)
        elif isinstance(block, Chart) and block.figure.data:
            kind, key = "Figure", block.name
        else:
            return block
        numbers = self._numbers[kind]
        number = numbers.setdefault(key + block.caption, len(numbers) + 1)
        return dataclasses.replace(block, caption=f"{kind} {number}. {block.caption}".strip())

    def table(
        self,
        metrics: Sequence[str] | None = None,
        references: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Show the mean ± s.d. over seeds, and write the same metrics to summary.tex.

        references: further rows, such as a ceiling or a published figure. Each label has its
            values by metric and grid axis.
        """
        shown = self._known(self._results.metrics if metrics is None else metrics)
        self._tabled += [name for name in shown if name not in self._tabled]
        folder.write_latex(self._results, self._tabled)
        folder.update_card(self._results, tabled=self._tabled)
        self.show(tables.summary_table(self._results, shown, references or {}))

    def findings(
        self,
        metrics: Sequence[str] | None = None,
        *,
        against: Sequence[str] = (),
        against_metrics: Mapping[str, str] | None = None,
        along: str | None = None,
        subjects: Sequence[str] | None = None,
    ) -> None:
        """Show the claims' verdicts and any search, and compare each arm with the baseline.

        Call it once: in a study without claims, it adjusts for all the comparisons that it makes.

        metrics: the metrics to compare. The default is the lab's main one.
        against: arms of trivial policies, with which the other arms are compared too.
        against_metrics: labels for other metrics of the same run, such as its score before
            training, with which the first of `metrics` is compared.
        along: a grid axis, whose values are compared with its first within each arm.
        subjects: the arms to compare beside those. The default is all, and fewer narrow the
            adjusted intervals.
        """
        results = self._results
        chosen = self._known(list(results.metrics)[:1] if metrics is None else metrics)
        options: dict[str, Any] = {"metrics": chosen, "against": list(against), "along": along}
        options |= {"against_metrics": against_metrics and dict(against_metrics)}
        options |= {"subjects": None if subjects is None else list(subjects)}
        judged, cells, others = folder.write_verdicts(results, options)
        said = sentences(results, others) + list(filter(None, [leads(results, others)]))
        folder.update_card(
            results,
            compared=options,
            findings=[] if judged else in_brief(results, others, said),
            headline=folder.headline(results, chosen),
        )
        if judged:
            self._show_claims(judged, cells)
        self.show(tuning.search_blocks(results))
        if others:
            self._show_comparisons(others, said, exploratory=bool(results.info.claims))
        elif not judged:
            self.show(
                Text("There is no verdict: it takes two finished arms with a seed in common.")
            )

    def _show_claims(self, judged: Sequence[Finding], cells: Sequence[Finding]) -> None:
        results = self._results
        self.show(Bullets([claims.answer(results, finding) for finding in judged]))
        self.show(claims.claims_table(results, judged))
        self._draw_claims(judged)
        if cells:
            table = tables.findings_table(results, cells)
            self.show(dataclasses.replace(table, caption="Each grid point by itself", folded=True))

    def _draw_claims(self, judged: Sequence[Finding]) -> None:
        results = self._results
        rows = [row for claim in judged for row in (claim, *claims.cell_findings(results, claim))]
        caption = (
            "Each claim's difference (diamond) and interval, with its margin shaded: a smaller "
            "difference does not matter. A ring is the paired difference of one seed, or of one "
            "grid point where there is only one seed."
        )
        if len(rows) > len(judged):
            caption += " Under a pooled claim are its grid points, with plain 95% intervals."
        self._draw_forest([row for row in rows if row.result.seeds], caption, "forest")

    def _show_comparisons(
        self, findings: Sequence[Finding], said: Sequence[str], exploratory: bool
    ) -> None:
        if exploratory:
            self.show(
                Text(
                    "The comparisons below are exploratory. They were not stated as claims, and "
                    "each has a plain 95% interval, so about one in twenty will mislead."
                )
            )
        self.show(Bullets(said), tables.findings_table(self._results, findings))
        self._draw_comparisons(findings, exploratory)

    def _draw_comparisons(self, findings: Sequence[Finding], exploratory: bool) -> None:
        caption = (
            "The differences with their 95% intervals. One that crosses zero is not detectable."
        )
        if not exploratory and family_size(findings) > 1:
            caption = (
                "The differences. Thick bars are plain 95% intervals. Thin ones are adjusted for "
                f"these {family_size(findings)} comparisons, and a difference is detectable only "
                "if its thin bar is clear of zero."
            )
        self._draw_forest([f for f in findings if f.result.seeds > 1], caption, "differences")

    def _draw_forest(self, rows: Sequence[Finding], caption: str, name: str) -> None:
        """Draw the comparisons, unless the report has opened with the same figure."""
        drawn = [(row.metric, row.label) for row in rows]
        if drawn and drawn == self._opened_with:
            self.show(Text("Figure 1, at the top of the report, shows these differences."))
        elif drawn:
            if not self._numbers["Figure"]:
                self._opened_with = drawn
            self.show(charts.forest(self._results, rows, caption, name))

    def limits(self, *more: str | None) -> None:
        """Show the study's own limits, and then those that follow from the scale and the seeds."""
        results = self._results
        seeds = min(len(group.done) for group in results.groups)
        points = [*more, opening.scale_note(results)]
        judged = [
            f.result.seeds for f in claims.judge_claims(results) if not math.isnan(f.result.low)
        ]
        if judged:
            points.append(
                "No test sees a failure that has not happened yet: n seeds can miss a failure that "
                "is rarer than about 3 in n, and a claim here rests on "
                f"{counted(min(judged), 'seed')}."
            )
        elif seeds == 1:
            points.append("One seed gets no verdict: run-to-run spread is unknown.")
        elif 1 < seeds < 10:
            points.append(
                f"With {seeds} seeds only large differences are detectable. Finding none does not "
                "show that there is none."
            )
        self.show(Bullets(list(filter(None, points)) or ["None follow from the seeds or scale."]))

    def reproduce(self) -> None:
        """End the report with the command, hardware and versions, and raise if a run failed."""
        results = self._results
        card = folder.read_card(results) | {"parameters": results.info.parameters}
        self.show(Code(command(card)), Bullets(_provenance(results)))
        if results.state == "failed" and not folder.in_batch():  # Plain papermill must not exit 0.
            raise RuntimeError("Some runs failed. The top of the report lists them.")

    def _known(self, metrics: Iterable[str]) -> list[str]:
        results = self._results
        for name in metrics:
            if name not in (*results.metrics, *results.lab.metrics):
                raise KeyError(f"The {results.lab.name} lab has no metric '{name}'.")
        return [name for name in metrics if name in results.metrics]


def _provenance(results: Results) -> list[str]:
    runs = {run.id: run for run in (*results.runs, *(run for _, run in results.prerequisites))}
    records = [run.record for run in runs.values() if run.record]
    if not records:
        return ["Nothing has run yet."]

    def pairs(key: str, length: int | None = None) -> list[str]:
        found = (f"{name} {value[:length]}" for r in records for name, value in r[key].items())
        return list(dict.fromkeys(found))

    devices = listed(list(dict.fromkeys(record["device"] for record in records)))
    seconds = duration(sum(record["seconds"] for record in records))
    facts = {
        "Versions": pairs("packages"),
        "Hub revisions": pairs("hub_revisions", 10),
        "SHA-256 of input files": pairs("data", 12),
        "Code digest": list(dict.fromkeys(code for record in records for code in record["code"])),
    }
    return [
        f"{counted(len(records), 'run')}, with any prerequisites, took {seconds} on {devices}.",
        *(f"{label}: {', '.join(values)}." for label, values in facts.items() if values),
    ]


def _unlike_hardware(results: Results) -> list[str]:
    """Warn where compared runs state a precision, and did not all compute in the same way."""
    warnings = []
    for groups in results.by_point():
        arms: dict[str, list[str]] = {}
        for group in groups:
            for run in group.done:
                for stretch in run.record.get("stretches", []):
                    if stretch["precision"]:
                        way = f"{stretch['precision']} on {stretch['device']}"
                        arms.setdefault(way, []).append(group.arm)
        if len(arms) > 1:
            ways = [
                f"{way} for {listed(list(dict.fromkeys(names)))}" for way, names in arms.items()
            ]
            warnings.append(
                f"These runs did not all compute in the same way: {'; '.join(ways)}. That can "
                "change their scores, and their times can't be compared."
            )
    return list(dict.fromkeys(warnings))
