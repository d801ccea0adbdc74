"""The `labkit` command."""

import enum
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from labkit import __version__, terminal
from labkit.errors import InputError, InputWarning
from labkit.files import DISK_ERRORS
from labkit.garbage import collect_less

if TYPE_CHECKING:
    from labkit.studies.plan import Plan
    from labkit.studies.read import Params
    from labkit.studies.render.rendering import Target
    from labkit.studies.schedule.training import Ending

# Each command imports what it needs, so that --help is quick.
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
        help="A study, a lab, all, a params file, a notebook, or the .py file of your own lab. "
        "The default is each lab's main study.",
        show_default=False,
    ),
]
Scale = Annotated[
    str | None,
    _option(
        "--scale", "SCALE", "The size of the study: smoke, quick (the default), colab or full."
    ),
]
Sets = Annotated[
    list[str] | None,
    _option("--set", "NAME=VALUE", "Give a setting to every arm. It can be repeated."),
]
Seeds = Annotated[
    str | None,
    _option(
        "--seeds",
        "0,1,2",
        "Replace the study's seeds. 0-19 is a range, and auto adds seeds as needed.",
    ),
]
MinSeeds = Annotated[int | None, _option("--min-seeds", "N", "With auto, the first look's seeds.")]
MaxSeeds = Annotated[int | None, _option("--max-seeds", "N", "With auto, the last look's seeds.")]
Claims = Annotated[
    list[str] | None,
    _option("--claim", "YAML", "Replace the study's claims with this one. It can be repeated."),
]
Metrics = Annotated[str | None, _option("--metrics", "YAML", "Add metrics computed from the logs.")]
Search = Annotated[str | None, _option("--search", "YAML", "Tune the settings in this space.")]
Arms = Annotated[str | None, _option("--arms", "A,B", "Keep only these of the study's arms.")]
Out = Annotated[
    str | None, _option("--out", "DIR", "The folder for results. The default is results.")
]
Name = Annotated[str | None, _option("--name", "TEXT", "A label for the report and its runs.")]
Jobs = Annotated[
    int | None,
    _option("--jobs", "N", "The number of runs at a time. The default is one for each core."),
]
TimeLimit = Annotated[
    str | None, _option("--time-limit", "25m", "Pause after this long, such as 90s, 25m or 2h.")
]
MaxRuns = Annotated[int | None, _option("--max-runs", "N", "Train at most this many runs.")]
Rerun = Annotated[
    str | None, _option("--rerun", "WHICH", "Train these runs afresh: failed, stale or all.")
]
FailFast = Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failed run.")]
Address = Annotated[
    str | None, _option("--scheduler", "ADDRESS", "Train on this Dask scheduler's workers.")
]
Measure = Annotated[
    bool, typer.Option("--measure", help="Time a few real steps of each kind of run.")
]
KeepStale = Annotated[
    bool,
    typer.Option("--keep-stale", help="Use and resume runs that other code trained, labelled."),
]
Trust = Annotated[
    list[str] | None,
    _option("--trust", "FILE", "Let this file of yours be executed, though it has changed."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


_FLAGS_HELP = "After --, an old script's flags are read as settings: -- --n_steps 192 --seed 925"


class _TakesFlags(TyperCommand):
    """Everything from the first flag after `--` is kept for `read_flags`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        after = args.index("--") + 1 if "--" in args else len(args)
        first = next((n for n in range(after, len(args)) if args[n].startswith("-")), len(args))
        ctx.meta["flags"] = args[first:]
        return super().parse_args(ctx, args[:first])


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

    terminal.print_columns([name, catalog.question(name)] for name in catalog.study_names())


@app.command()
def settings(lab: Annotated[str, typer.Argument(metavar="LAB")]) -> None:
    """List a lab's settings, with their defaults and meanings."""
    from labkit.labs import find_lab, is_lab_file
    from labkit.reports.text import setting_text
    from labkit.studies.catalog import params_path
    from labkit.yaml_text import read_yaml

    found = find_lab(lab if is_lab_file(lab) else lab.partition("/")[0])
    scales = {} if found.source else read_yaml(params_path(f"{found.name}/scales"))
    defaults = found.settings_type.defaults()
    for name, field in found.settings_type.model_fields.items():
        by_scale = [f"{s}: {setting_text(v[name])}" for s, v in scales.items() if name in (v or {})]
        print(f"{name} = {setting_text(defaults[name])}", *(f"({text})" for text in by_scale))
        print(f"    {field.description or ''}".rstrip())


@app.command(cls=_TakesFlags, epilog=_FLAGS_HELP)
def plan(
    context: typer.Context,
    targets: Targets = None,
    scale: Scale = None,
    sets: Sets = None,
    seeds: Seeds = None,
    min_seeds: MinSeeds = None,
    max_seeds: MaxSeeds = None,
    arms: Arms = None,
    claims: Claims = None,
    metrics: Metrics = None,
    search: Search = None,
    out: Out = None,
    name: Name = None,
    jobs: Jobs = None,
    keep_stale: KeepStale = False,
    measure: Measure = False,
    as_json: AsJson = False,
) -> None:
    """Validate, list the runs with their states, and estimate time and disk. Trains nothing."""
    from labkit.studies.schedule.scheduler import Controls
    from labkit.studies.schedule.training import warn
    from labkit.studies.status import planned

    plans, _ = _targets(targets, _options(context, sets, out, name, scale, seeds, arms))
    found = planned(plans, measure, Controls(jobs).jobs)
    warn(found.notes)
    terminal.print_runs(found.entries, as_json, found.outlook)


@app.command(cls=_TakesFlags, epilog=_FLAGS_HELP)
def run(
    context: typer.Context,
    targets: Targets = None,
    scale: Scale = None,
    sets: Sets = None,
    seeds: Seeds = None,
    min_seeds: MinSeeds = None,
    max_seeds: MaxSeeds = None,
    arms: Arms = None,
    claims: Claims = None,
    metrics: Metrics = None,
    search: Search = None,
    out: Out = None,
    name: Name = None,
    jobs: Jobs = None,
    time_limit: TimeLimit = None,
    max_runs: MaxRuns = None,
    scheduler: Address = None,
    rerun: Rerun = None,
    keep_stale: KeepStale = False,
    fail_fast: FailFast = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Train in this process, so that breakpoints work.")
    ] = False,
) -> None:
    """Train what is missing, execute the notebooks and render the reports."""
    from labkit.studies.schedule.scheduler import Controls
    from labkit.studies.schedule.training import train_missing

    controls = Controls(jobs, time_limit, max_runs, rerun, fail_fast, scheduler, debug)
    plans, found = _targets(targets, _options(context, sets, out, name, scale, seeds, arms))
    ending = train_missing(plans, controls)
    _exit(ending, _render(found, None if scheduler else jobs))


@app.command(cls=_TakesFlags, epilog=_FLAGS_HELP)
def report(
    context: typer.Context,
    targets: Targets = None,
    scale: Scale = None,
    sets: Sets = None,
    seeds: Seeds = None,
    min_seeds: MinSeeds = None,
    max_seeds: MaxSeeds = None,
    arms: Arms = None,
    claims: Claims = None,
    metrics: Metrics = None,
    search: Search = None,
    out: Out = None,
    name: Name = None,
    jobs: Jobs = None,
    keep_stale: KeepStale = False,
) -> None:
    """Render the reports from the runs that exist. Trains nothing."""
    from labkit.studies.schedule.scheduler import Controls
    from labkit.studies.store import require_writable

    plans, found = _targets(targets, _options(context, sets, out, name, scale, seeds, arms))
    for each in plans:
        require_writable(each.info.out)
    if "notebook failed" in _render(found, Controls(jobs).jobs):
        raise typer.Exit(Exit.FAILED)


@app.command()
def status(
    out: Out = None,
    lab: Annotated[str | None, _option("--lab", "LAB", "List only this lab's runs.")] = None,
    study: Annotated[
        str | None, _option("--study", "STUDY", "List only the runs of this study or --name.")
    ] = None,
    state: Annotated[
        str | None, _option("--state", "STATE", "List only running, paused, failed, done or stale.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs under --out, each with its state, progress, disk use and error."""
    from labkit.reports.text import size
    from labkit.studies.status import stored

    entries = stored(out, lab, study, state)
    total = f"They use {size(sum(entry['bytes'] for entry in entries))} of disk." if entries else ""
    terminal.print_runs(entries, as_json, total)


@app.command()
def clean(
    out: Out = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete what is listed.")] = False,
) -> None:
    """List the files that can go without losing a result. Only --delete removes them."""
    from labkit.reports.text import counted, size
    from labkit.studies import housekeeping
    from labkit.studies.schedule.estimates import disk_use
    from labkit.studies.status import existing_out

    folder = existing_out(out)
    clutter = housekeeping.find_clutter(folder)
    sizes = [disk_use(each.path) for each in clutter]
    terminal.print_columns(
        [size(count), each.path.relative_to(folder), each.kind]
        for each, count in zip(clutter, sizes, strict=True)
    )
    amount = f"{counted(len(clutter), 'file')} ({size(sum(sizes))})"
    if delete:
        housekeeping.delete(clutter)
        print(f"Deleted {amount}.")
    else:
        print(f"{amount} can go. Add --delete to delete them." if clutter else "Nothing can go.")
    if replaced := disk_use(folder / "replaced"):
        print(f"replaced/ holds {size(replaced)} of earlier results, which only you can delete.")


@app.command()
def repin(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="The default is every pinned model."),
    ] = None,
    out: Out = None,
) -> None:
    """Move hub models on to their newest commits. Runs that used the earlier ones become stale."""
    from labkit import hub
    from labkit.studies.status import existing_out

    moved = hub.move_pins(existing_out(out), names or [])
    for name, (old, new) in moved.items():
        print(f"{name} has moved from commit {old[:8]} to {new[:8]}.")
    if not moved:
        print("Every pinned model is at its newest commit.")


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN[@STEP]", help="An id, name or folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    out: Out = None,
    trust: Trust = None,
) -> None:
    """Write a run's policy in its ecosystem's format, with its settings."""
    from labkit.studies import housekeeping

    folder = folder.expanduser()
    exported = housekeeping.export(run, folder, out, trust or ())
    files = ", ".join(sorted(path.name for path in folder.iterdir()))
    print(f"Exported the run {exported.id} to {folder}: {files}.")


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Ids, names or folders.")],
    out: Out = None,
    name: Name = None,
    curves: Annotated[
        list[str] | None, _option("--curves", "A,B", "Draw these columns of the logs.")
    ] = None,
) -> None:
    """One report over any runs of a lab: what differs, the curves, and the table."""
    from labkit.reports.design import differences_table
    from labkit.studies.commands import comparison

    target = comparison(runs, out, name, ",".join(curves or ()))
    results = target.results()
    if table := differences_table(results):
        terminal.print_frame(table.frame)
        print()
    terminal.print_scores(results)
    if "notebook failed" in _render([target], 1):
        raise typer.Exit(Exit.FAILED)


@app.command(cls=_TakesFlags, epilog=_FLAGS_HELP)
def evaluate(
    context: typer.Context,
    run: Annotated[
        str,
        typer.Argument(
            metavar="RUN[@STEP]",
            help="An id, name or folder, or other weights. @all is every kept checkpoint.",
        ),
    ],
    study: Annotated[
        str | None, _option("--study", "STUDY", "Score another program's weights as this does.")
    ] = None,
    scale: Scale = None,
    sets: Sets = None,
    out: Out = None,
    name: Name = None,
    jobs: Jobs = None,
    time_limit: TimeLimit = None,
    scheduler: Address = None,
    rerun: Rerun = None,
    keep_stale: KeepStale = False,
    trust: Trust = None,
) -> None:
    """Score a checkpoint under other evaluation settings, and keep the result. Trains nothing."""
    from labkit.reports.folder import write_tables
    from labkit.studies.commands import plan_evaluation, with_timeline
    from labkit.studies.schedule.scheduler import Controls
    from labkit.studies.schedule.training import train_missing, warn

    controls = Controls(jobs, time_limit, rerun=rerun, scheduler=scheduler)
    evaluation = plan_evaluation(run, _options(context, sets, out, name, scale), trust or ())
    ending = train_missing([evaluation], controls)
    results = with_timeline(evaluation.results())
    write_tables(results)
    warn([text for each in results.runs for text in each.record.get("warnings", [])])
    warn(results.notices())
    if results.shown:
        terminal.print_frame(results.table().drop(columns="arm").iloc[:, :7].round(3))
        print(f"\nThe timeline is {results.info.folder / 'figures/timeline.png'}")
    elif results.done:
        terminal.print_scores(results)
        print(f"\nKept as {', '.join(each.id for each in results.done)}, which compare takes too.")
    _exit(ending, {results.state})


@app.command(cls=_TakesFlags, epilog="Flags after -- are read as if they followed the command.")
def translate(
    context: typer.Context,
    study: Annotated[str, typer.Argument(metavar="STUDY")],
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="A command line, or a YAML, JSON or TOML config."),
    ],
) -> None:
    """Print a params file for another program's command line or config. Nothing is executed."""
    from labkit.studies import translate

    print(translate.translate(study, files, context.meta["flags"]), end="")


@app.command("import")
def import_logs(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="TensorBoard folders, or CSV or JSON Lines logs."),
    ],
    name: Annotated[str, _option("--name", "NAME", "The name by which compare finds the runs.")],
    renames: Annotated[
        list[str] | None,
        _option(
            "--map", "THEIRS=OURS", "Give a column or tag one of our names. It can be repeated."
        ),
    ] = None,
    seeds: Annotated[
        str | None, _option("--seeds", "0,1,2", "The runs' seeds, if their names don't say.")
    ] = None,
    final_points: Annotated[
        int, typer.Option(min=1, metavar="N", help="A final score is the mean of this many points.")
    ] = 1,
    out: Out = None,
) -> None:
    """Store another program's logs as read-only runs, which compare takes."""
    from labkit.studies import importing
    from labkit.studies.read import Params
    from labkit.studies.store import out_folder

    pairs = [text.rpartition("=")[::2] for text in renames or ()]
    if not all(theirs.strip() and ours.strip() for theirs, ours in pairs):
        raise InputError("--map: expected THEIRS=OURS, such as charts/episodic_return=reward.")
    mapping = {theirs.strip(): ours.strip() for theirs, ours in pairs}
    numbers = Params.of("command line", {"seeds": seeds}).seeds("quick")
    if isinstance(numbers, str):
        raise InputError("--seeds: give the seeds that the runs were trained with.")
    paths = [path.expanduser() for path in paths]
    lines = importing.import_logs(paths, name, mapping, numbers, out_folder(out), final_points)
    print(*lines, sep="\n")


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    env: Annotated[
        str, typer.Option("--env", metavar="ID", help="The Gymnasium environment's id.")
    ] = "CartPole-v1",
    algorithm: Annotated[
        str,
        typer.Option("--algorithm", "--algo", metavar="NAME", help="ppo, a2c, dqn, sac or td3."),
    ] = "ppo",
) -> None:
    """Write a lab of your own, with its params file and notebook, for a Gymnasium environment."""
    from labkit.studies.new_lab import write_lab

    try:
        lab, params, notebook = write_lab(name, env, algorithm)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}.") from None
    print(f"Wrote {lab}, {params} and {notebook}. To train, give: labkit run {params}")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy out the notebooks and params, to edit. Commands given in DIR then use the copies."""
    from labkit.reports.text import counted
    from labkit.studies.catalog import copy_out

    try:
        written, kept = copy_out(folder.expanduser())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from None
    left = f" {counted(len(kept), 'file')} there already stayed as they were." if kept else ""
    print(f"Copied {counted(len(written), 'file')} to {folder}.{left}")


def _options(
    context: typer.Context,
    sets: Sequence[str] | None,
    out: str | None,
    name: str | None,
    scale: str | None = None,
    seeds: str | None = None,
    arms: str | None = None,
) -> "Params":
    from labkit.studies.read import Params, read_flags
    from labkit.yaml_text import parse_yaml

    flags = read_flags(context.meta["flags"])
    for assignment in sets or []:
        # A Chinese or Japanese keyboard types the full-width equals sign.
        if not (found := re.fullmatch(r"\s*([^=＝\s][^=＝]*?)\s*[=＝](.*)", assignment, re.DOTALL)):
            raise InputError(f"--set {assignment[:100]}: expected NAME=VALUE.")
        setting, value = found[1], found[2].strip()
        if setting in flags["settings"]:
            raise InputError(f"--set {setting}: it is repeated.")
        flags["settings"][setting] = value
    if context.params.get("keep_stale"):
        flags["settings"]["keep_stale"] = True
    given: dict[str, Any] = {"scale": scale, "seeds": seeds, "arms": arms, "out": out, "name": name}
    given |= {key: context.params.get(key) for key in ("study", "min_seeds", "max_seeds")}
    for key in ("metrics", "search"):
        given[key] = context.params.get(key) and parse_yaml(context.params[key], f"--{key}")
    given["claims"] = [
        parse_yaml(text, "--claim") for text in context.params.get("claims") or ()
    ] or None
    if twice := [key for key in flags if given.get(key) is not None]:
        raise InputError(f"--{twice[0]}: it is given after -- too.")
    return Params.of("command line", given | flags)


def _targets(names: Sequence[str] | None, options: "Params") -> tuple[list["Plan"], list["Target"]]:
    from labkit.studies.store import import_results
    from labkit.studies.study import find_targets

    found = find_targets(names or [], options)
    for out in {each.info.out for each, _ in found}:
        import_results(out)
    return [each for each, _ in found], [target for _, target in found]


def _render(targets: Sequence["Target"], jobs: int | None) -> set[str]:
    """Render the reports, print their headlines, and return the states that they are in."""
    from labkit.reports.folder import read_card
    from labkit.reports.generated import index_path
    from labkit.studies.render.rendering import render_all
    from labkit.studies.schedule.training import warn

    states, outs = set(), set()
    for results, error in render_all(targets, jobs):
        states.add("notebook failed" if error else results.state)
        outs.add(results.info.out)
        card = read_card(results)
        print(f"\n{results.info.study} ({results.state}): {card['headline']}")
        for answer in card["answers"]:
            print(f"  {answer}")
        print(f"  {results.info.folder / 'report.html'}", *results.messages, sep="\n", flush=True)
        warn(results.notices())
        if error:
            print(f"The notebook failed: {error}", file=sys.stderr)
    for out in sorted(outs):
        print(f"\nAll reports: {index_path(out)}")
    return states


def _exit(ending: "Ending", states: set[str]) -> None:
    if ending.interrupted:
        raise typer.Exit(Exit.INTERRUPTED)
    if ending.failed or states & {"failed", "notebook failed"}:
        raise typer.Exit(Exit.FAILED)
    if states != {"done"}:
        print("Work is left. Run the same command again to carry on.")
        raise typer.Exit(Exit.PAUSED)


def _show_warning(message: object, category: type[Warning], *where: Any, **more: Any) -> None:
    kind = "Note" if issubclass(category, InputWarning) else category.__name__
    print(f"{kind}: {message}", file=sys.stderr)


def main() -> None:
    collect_less()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    warnings.showwarning = _show_warning
    try:
        app(prog_name="labkit")
    except InputError as error:
        print(f"labkit: {error}", file=sys.stderr)
        sys.exit(Exit.BAD_INPUT)
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        advice = "Make sure that the disk has room, and give the same command again to carry on."
        print(f"labkit: {error.strerror}. {advice}", file=sys.stderr)
        sys.exit(Exit.FAILED)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
