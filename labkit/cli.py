"""The `labkit` command."""

import enum
import json
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from labkit import __version__
from labkit.errors import InputError

if TYPE_CHECKING:
    from labkit.studies.batch import Target

# Commands import what they need, so that --help is quick.
app = typer.Typer(
    help="Run reinforcement-learning studies and render their reports.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PAUSED = 3
    INTERRUPTED = 130


def _option(name: str, value: str, meaning: str) -> Any:
    return typer.Option(name, metavar=value, help=meaning, show_default=False)


Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TARGET]...",
        help="A study, a lab, all, a params file or a notebook. Default: each lab's main study.",
        show_default=False,
    ),
]
Scale = Annotated[str | None, _option("--scale", "SCALE", "smoke, quick (the default) or full.")]
Sets = Annotated[list[str] | None, _option("--set", "NAME=VALUE", "A setting. Repeatable.")]
Seeds = Annotated[str | None, _option("--seeds", "0,1,2", "Replaces the study's seeds.")]
Arms = Annotated[str | None, _option("--arms", "A,B", "Keeps only these of the study's arms.")]
Out = Annotated[str | None, _option("--out", "DIR", "Where results go. Default: results.")]
Name = Annotated[str | None, _option("--name", "TEXT", "A label for the report and its runs.")]
Jobs = Annotated[int | None, _option("--jobs", "N", "Runs at a time. Default: one per core.")]
TimeLimit = Annotated[str | None, _option("--time-limit", "25m", "Then pause. Also 90s or 2h.")]
MaxRuns = Annotated[int | None, _option("--max-runs", "N", "Train at most this many runs.")]
Rerun = Annotated[str | None, _option("--rerun", "WHICH", "Start afresh: failed, stale or all.")]
FailFast = Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failed run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"labkit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("list")
def list_studies() -> None:
    """List the studies, each with its question."""
    from labkit.studies import catalog

    _print_columns([name, catalog.question(name)] for name in catalog.study_names())


@app.command()
def settings(lab: Annotated[str, typer.Argument(metavar="LAB")]) -> None:
    """List a lab's settings, with their defaults and meanings."""
    from labkit.labs import find_lab
    from labkit.reports.text import setting_text
    from labkit.studies.catalog import params_path
    from labkit.yaml_text import read_yaml

    found = find_lab(lab.partition("/")[0])
    scales = read_yaml(params_path(f"{found.name}/scales"))
    defaults = found.settings_type().model_dump(mode="json")
    for name, field in found.settings_type.model_fields.items():
        by_scale = [f"{s}: {setting_text(v[name])}" for s, v in scales.items() if name in (v or {})]
        print(f"{name} = {setting_text(defaults[name])}", *(f"({text})" for text in by_scale))
        print(f"    {field.description}")


@app.command()
def plan(
    targets: Targets = None,
    scale: Scale = None,
    sets: Sets = None,
    seeds: Seeds = None,
    arms: Arms = None,
    out: Out = None,
    name: Name = None,
    as_json: AsJson = False,
) -> None:
    """Validate, and list the runs with their states. Trains nothing."""
    from labkit.studies import listing
    from labkit.studies.training import warn

    plans = [target.plan for target in _targets(targets, scale, sets, seeds, arms, out, name)]
    entries, to_train, notes = listing.planned(plans)
    warn(notes)
    _print_runs(entries, as_json, f"{to_train} to train.")


@app.command()
def run(
    targets: Targets = None,
    scale: Scale = None,
    sets: Sets = None,
    seeds: Seeds = None,
    arms: Arms = None,
    out: Out = None,
    name: Name = None,
    jobs: Jobs = None,
    time_limit: TimeLimit = None,
    max_runs: MaxRuns = None,
    rerun: Rerun = None,
    fail_fast: FailFast = False,
) -> None:
    """Train what is missing, execute the notebooks and render the reports."""
    from labkit.studies.controls import Controls
    from labkit.studies.training import train_missing

    controls = Controls(jobs, time_limit, max_runs, rerun, fail_fast)
    found = _targets(targets, scale, sets, seeds, arms, out, name)
    ending = train_missing([target.plan for target in found], controls)
    states = _render(found, jobs)
    if ending.interrupted:
        raise typer.Exit(Exit.INTERRUPTED)
    if ending.failed or states & {"failed", "notebook failed"}:
        raise typer.Exit(Exit.FAILED)
    if states != {"done"}:
        print("Work is left. Run the same command again to carry on.")
        raise typer.Exit(Exit.PAUSED)


@app.command()
def report(
    targets: Targets = None,
    scale: Scale = None,
    sets: Sets = None,
    seeds: Seeds = None,
    arms: Arms = None,
    out: Out = None,
    name: Name = None,
    jobs: Jobs = None,
) -> None:
    """Render the reports from the runs that exist. Trains nothing."""
    from labkit.studies.controls import Controls
    from labkit.studies.jobs import require_writable

    found = _targets(targets, scale, sets, seeds, arms, out, name)
    for target in found:
        require_writable(target.plan.request.out)
    if "notebook failed" in _render(found, Controls(jobs).jobs):
        raise typer.Exit(Exit.FAILED)


@app.command()
def status(out: Out = None, as_json: AsJson = False) -> None:
    """List every run under --out, with its state, progress and error."""
    from labkit.studies import listing

    _print_runs(listing.stored(out), as_json)


def _targets(
    targets: Sequence[str] | None,
    scale: str | None,
    sets: Sequence[str] | None,
    seeds: str | None,
    arms: str | None,
    out: str | None,
    name: str | None,
) -> list["Target"]:
    from labkit.studies.batch import find_targets
    from labkit.studies.params import Params

    values: dict[str, str] = {}
    for assignment in sets or []:
        setting, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals or not setting:
            raise InputError(f"--set {assignment}: expected NAME=VALUE.")
        if setting in values:
            raise InputError(f"--set {setting}: it is repeated.")
        values[setting] = value
    given = {"scale": scale, "settings": values, "seeds": seeds, "arms": arms, "out": out}
    return find_targets(targets or [], Params.of("command line", {**given, "name": name}))


def _render(targets: Sequence["Target"], jobs: int | None) -> set[str]:
    """Returns the states that the reports are in."""
    from labkit.reports.folder import read_card
    from labkit.studies.batch import render_all
    from labkit.studies.training import warn

    states = set()
    for results, error in render_all(targets, jobs):
        card = read_card(results)
        states.add("notebook failed" if error else results.state)
        print(f"\n{results.info.study} ({results.state}): {card['headline']}")
        print(f"  {results.info.folder / 'report.html'}", flush=True)
        warn(results.stale_notices())
        if error:
            print(f"The notebook failed: {error}", file=sys.stderr)
    for out in dict.fromkeys(target.plan.request.out for target in targets):
        print(f"\nAll reports: {out / 'index.html'}")
    return states


def _print_runs(entries: Sequence[dict[str, Any]], as_json: bool, remark: str = "") -> None:
    if as_json:
        print(json.dumps({"runs": entries}))
        return
    from labkit.reports.text import counted, label_text

    rows = [
        [
            run["id"],
            run["study"] or run["lab"],
            label_text(run["arm"] or f"({run['prerequisite'] or 'unlabelled'})", run["point"]),
            run["seed"],
            run["state"] + ", stale" * run["stale"],
            f"{run['step']:,}/{run['total']:,}" if run["total"] else "",
            (run["error"] or "").partition("\n")[0],
        ]
        for run in entries
    ]
    if rows:
        _print_columns([["run", "study", "arm", "seed", "state", "progress", ""], *rows])
    print(f"{counted(len({run['id'] for run in entries}), 'run')}. {remark}".strip())
    if any(run["stale"] for run in entries):
        print("Stale runs are still used. To train them afresh, run with --rerun stale.")


def _print_columns(rows: Iterable[Sequence[object]]) -> None:
    texts = [[str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="labkit")
    except InputError as error:
        print(f"labkit: {error}", file=sys.stderr)
        sys.exit(Exit.BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
