"""`Study`: what a notebook or a script runs."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, Self

from labkit.reports.folder import in_batch, write_tables
from labkit.reports.results import Results
from labkit.studies.batch import planned
from labkit.studies.cells import kernel_params
from labkit.studies.controls import Controls
from labkit.studies.out import require_writable
from labkit.studies.params import Params
from labkit.studies.progress import in_notebook
from labkit.studies.rendering import draw_figures
from labkit.studies.request import Request
from labkit.studies.training import train_missing, warn


class Study:
    """Arms x grid x seeds. The arguments are a notebook's parameters; None leaves one as it is.

    Bad ones raise InputError at once.
    """

    def __init__(
        self,
        study: str | None = None,
        *,
        scale: str | None = None,
        params: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        arms: Mapping[str, Any] | Sequence[str] | None = None,
        grid: Mapping[str, Any] | None = None,
        seeds: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        out: str | os.PathLike[str] | None = None,
        name: str | None = None,
        based_on: str | os.PathLike[str] | None = None,
        continue_from: str | os.PathLike[str] | None = None,
    ) -> None:
        given: dict[str, Any] = {
            "study": study,
            "scale": scale,
            "params": params,
            "settings": settings,
        }
        given |= {"arms": arms, "grid": grid, "seeds": seeds, "out": out, "name": name}
        given |= {"based_on": based_on, "continue_from": continue_from}
        self._plan, self._target = planned(Request.of(Params.of("Study", given)))

    @classmethod
    def from_notebook(cls) -> Self:
        """The study in this notebook's parameters cell, with whatever papermill passed."""
        study = cls.__new__(cls)
        study._plan, study._target = planned(Request.of(*kernel_params()))
        return study

    def run(
        self,
        *,
        jobs: int | None = None,
        time_limit: str | float | None = None,
        max_runs: int | None = None,
        rerun: str | None = None,
        fail_fast: bool = False,
        scheduler: str | None = None,
        watch: bool = False,
    ) -> Results:
        """Train what is missing, write the tables, and return the results.

        A run that fails or pauses raises nothing: see `Results.state`.

        watch: in a notebook, open TensorBoard first.
        """
        controls = Controls(jobs, time_limit, max_runs, rerun, fail_fast, scheduler)
        if watch and not in_batch():
            self._open_tensorboard()
        # A batch trains first, and then executes the notebook only to report.
        interrupted = not in_batch() and train_missing([self._plan], controls).interrupted
        results = self.results()
        write_tables(results)
        if not in_notebook():
            warn(results.stale_notices())
            for message in results.messages:
                print(message)
            if interrupted:
                raise KeyboardInterrupt
        return results

    def results(self) -> Results:
        """What exists now. Trains and writes nothing."""
        draw = functools.partial(draw_figures, self._target)
        return dataclasses.replace(self._plan.results(), draw=draw)

    def _open_tensorboard(self) -> None:
        from IPython.core.getipython import get_ipython

        require_writable(self._plan.info.out)
        folder = self._plan.info.out / "tensorboard"
        folder.mkdir(exist_ok=True)
        arguments = f"--logdir {shlex.quote(str(folder))}"
        shell: Any = get_ipython()
        if in_notebook():
            shell.extension_manager.load_extension("tensorboard")
            shell.run_line_magic("tensorboard", arguments)
        else:
            warn([f"To watch, run: tensorboard {arguments}"])
