"""A plotly figure as a report shows and stores it."""

import base64
import dataclasses
import json
import os
import tempfile
import warnings
from html import escape, unescape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs_version
from plotly.utils import PlotlyJSONEncoder

from labkit.csv_text import table_text
from labkit.errors import InputError, InputWarning
from labkit.files import atomic_path, safe_name
from labkit.reports import static
from labkit.reports.blocks import FIGURE_TYPE, Bundle, Text, safe_html
from labkit.reports.drawable import left_out
from labkit.reports.generated import write_generated

# The picture stays wherever scripts don't run, and in a narrow window, where plotly's text would
# overprint. report.html has plotly.js inside it; a live notebook fetches it, as a module so that a
# page's require.js can't get in the way.
_SCRIPT = """(function (box) {
  if (!box) return;
  const picture = box.firstElementChild, plot = document.createElement("div"), figure = FIGURE;
  let drawnAt = 0;
  function draw() {
    const width = box.clientWidth;
    if (!width || width === drawnAt) return;
    drawnAt = width;
    box.replaceChildren(width < 700 ? picture : plot);
    if (width >= 700) Plotly.newPlot(plot, figure.data, {...figure.layout, width: width},
      {displaylogo: false, typesetMath: false,
       modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]]});
  }
  function start() { draw(); new ResizeObserver(() => setTimeout(draw)).observe(box); }
  if (window.Plotly) start(); else import("ADDRESS").then(start).catch(function () {});
})(document.currentScript && document.currentScript.previousElementSibling);"""


@dataclasses.dataclass(frozen=True, eq=False)
class Chart:
    """A figure whose files in figures/ are called `name`. `static.py` lists what it may hold."""

    name: str
    caption: str
    figure: go.Figure

    def bundle(self) -> Bundle:
        if not self.figure.data:
            return Text(f"No data for the figure '{self.name}'.").bundle()
        # The data stays in plain lists, since older viewers can't read plotly 6's packed arrays.
        figure = {
            "data": [trace.to_plotly_json() for trace in self.figure.data],
            "layout": self.figure.layout.to_plotly_json(),
        }
        figure["layout"]["meta"] = {**figure["layout"].get("meta", {}), "name": self.name}
        text = json.dumps(figure, cls=PlotlyJSONEncoder, separators=(",", ":"))
        picture = base64.b64encode(static.png(self.figure)).decode()
        address = f"https://cdn.plot.ly/plotly-{get_plotlyjs_version()}.min.js"
        script = _SCRIPT.replace("ADDRESS", address).replace("FIGURE", text.replace("<", "\\u003c"))
        image = f'<img src="data:image/png;base64,{picture}" alt="{escape(self.name)}" '
        image += 'style="width:820px;max-width:100%">'
        caption = f'<figcaption class="caption">{safe_html(self.caption)}</figcaption>'
        return {
            FIGURE_TYPE: json.loads(text),
            "text/html": f'<figure style="margin:1em 0"><div class="chart" style="overflow:hidden">'
            f"{image}</div><script>{script}</script>{caption}</figure>",
            "image/png": picture,
            "text/plain": self.caption,
        }

    def save(self, folder: Path) -> None:
        """Write the figure as a column-width PDF, and its data as CSV."""
        if self.figure.data:
            stem = safe_name(self.name)
            with tempfile.TemporaryDirectory() as scratch:
                static.pdf(self.figure, pdf := Path(scratch, "figure.pdf"))
                write_generated(folder / f"{stem}.pdf", pdf.read_bytes())
            write_generated(folder / f"{stem}.csv", table_text(self.data()))

    def data(self) -> pd.DataFrame:
        """Return every point that is drawn, by panel and series."""
        tables, titles = [], static.panel_titles(self.figure)
        for trace in (trace.to_plotly_json() for trace in self.figure.data):
            columns = {name: trace[name] for name in ("x", "y", "theta", "r") if name in trace}
            if "z" in trace:
                rows, across = np.indices(np.shape(trace["z"]))
                columns = {"x": across.ravel(), "y": rows.ravel(), "z": np.ravel(trace["z"])}
            for bars in ("error_x", "error_y"):
                if "array" in trace.get(bars, {}):
                    columns[bars] = trace[bars]["array"]
            panel = titles[static.panel_index(trace)]
            labels = {"panel": panel, "series": trace.get("meta") or trace.get("name", "")}
            tables.append(pd.DataFrame(labels | columns).map(_plain))
        return pd.concat(tables, ignore_index=True)


def figures_in(notebook: Any) -> dict[str, go.Figure]:
    """Return the charts of an executed notebook, by name."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    drawn = filter(None, (output.get("data", {}).get(FIGURE_TYPE) for output in outputs))
    return {
        figure["layout"]["meta"]["name"]: go.Figure(json.loads(json.dumps(figure)))
        for figure in drawn
    }


def save_figure(figure: go.Figure, path: str | os.PathLike[str]) -> None:
    """Write a plotly figure as a column-width PDF or a PNG, without needing Chrome.

    A kind of trace that it can't draw is an InputError, and a warning names any styling left out.
    """
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".pdf", ".png"):
        raise InputError(f"{path}: expected a name that ends in .pdf or .png.")
    with atomic_path(target) as partial:
        try:
            if target.suffix.lower() == ".pdf":
                static.pdf(figure, partial)
            else:
                partial.write_bytes(static.png(figure))
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"{path}: the figure can't be drawn: {error}") from error
    if names := left_out(figure):
        warnings.warn(
            f"{path} is drawn without {', '.join(names)}. plotly's own figure.write_image draws "
            "everything, and needs Chrome.",
            InputWarning,
            stacklevel=2,
        )


def _plain(value: Any) -> Any:
    return unescape(value) if isinstance(value, str) else value
