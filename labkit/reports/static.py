"""Drawing a plotly figure with matplotlib, since plotly's own export needs Chrome.

It draws scatter traces (lines, markers, text, error bars and fills), and bar, heatmap and barpolar
traces. It knows a grid of panels, second y axes, log, date, category and reversed axes,
annotations, and line and rect shapes. `drawable.py` prepares a figure, and names what is left out.
"""

import colorsys
import contextlib
import datetime
import functools
import io
import logging
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from html import unescape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import plotly.graph_objects as go
from matplotlib import dates, ticker
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from labkit.reports import fonts
from labkit.reports.drawable import drawable

COLUMN_INCHES = 3.4
_SCREEN_INCHES = 8.2
_USUAL_FONT = 13  # Another font size on the screen scales the picture's text in proportion.
_LONG_LABEL = 32
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.]+)?")
_DASHES = {"dash": "--", "dot": ":", "dashdot": "-.", "longdash": "--"}
_SYMBOLS = {"square": "s", "diamond": "D", "x": "X", "cross": "P", "star": "*", "triangle-up": "^"}

Spec = Mapping[str, Any]


def png(figure: go.Figure) -> bytes:
    drawn, small = io.BytesIO(), io.BytesIO()
    with _style(9, figure):
        size = ((figure.layout.width or 0) / 100 or _SCREEN_INCHES, _height(figure) / 100)
        # This copy is read back at once, so compressing it would only take time.
        canvas = _draw(figure, size, scale=0.75, legend_columns=6)
        canvas.savefig(drawn, format="png", dpi=130, pil_kwargs={"compress_level": 0})
    Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(small, "png")
    return small.getvalue()


def pdf(figure: go.Figure, path: Path) -> None:
    ticks = (str(text) for axis in figure.select_yaxes() for text in axis.ticktext or ())
    longest = max((len(line) for text in ticks for line in text.split("<br>")), default=0)
    # Several panels, or long labels beside one, leave room only for small type.
    is_tight = _panels(figure)["columns"] > 1 or longest > _LONG_LABEL
    with _style(5 if is_tight else 7, figure, for_pdf=True):
        width = figure.layout.width
        per_inch = width / COLUMN_INCHES if width else 190 if is_tight else 150
        size = (COLUMN_INCHES, _height(figure) / per_inch)
        drawn = _draw(figure, size, scale=0.35 if is_tight else 0.5, legend_columns=3)
        drawn.savefig(path, format="pdf", metadata={"CreationDate": None})


def panel_titles(figure: go.Figure) -> list[str]:
    return _panels(figure)["titles"]


def _height(figure: go.Figure) -> float:
    return figure.layout.height or 400


@contextlib.contextmanager
def _style(font_size: float, figure: go.Figure, for_pdf: bool = False) -> Iterator[None]:
    layout = figure.layout
    ink = _colour(layout.font.color or "black")
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    options: Any = {
        "font.family": fonts.families(for_pdf),
        "font.size": font_size * (layout.font.size or _USUAL_FONT) / _USUAL_FONT,
        **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), ink),
        "figure.facecolor": _colour(layout.paper_bgcolor or "white"),
        "axes.facecolor": _colour(layout.plot_bgcolor or "white"),
        "text.parse_math": False,
        "pdf.fonttype": 42,
        "axes.titlesize": "medium",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.linewidth": 0.5,
        "axes.axisbelow": True,
        "grid.color": "#e8e8e8",
        "grid.linewidth": 0.5,
    }
    with matplotlib.rc_context(options), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Missing glyphs and tight layouts would each warn.
        yield


def _panels(figure: go.Figure) -> Spec:
    """Return the panels' titles and the number of columns, and each x axis's place among them."""
    if isinstance(meta := figure.layout.meta, dict) and "titles" in meta:
        return {"places": {}, **meta}
    corners = {}
    for axis in figure.select_xaxes():
        beside = getattr(figure.layout, (axis.anchor or "y").replace("y", "yaxis"), None)
        top = (getattr(beside, "domain", None) or (0, 1))[1]
        corners[panel_index({"xaxis": axis.plotly_name})] = -top, (axis.domain or (0, 1))[0]
    rows, columns = ([*sorted({c[n] for c in corners.values()})] or [0] for n in range(2))
    places = {n: rows.index(r) * len(columns) + columns.index(c) for n, (r, c) in corners.items()}
    return {"titles": [""] * len(rows) * len(columns), "columns": len(columns), "places": places}


def panel_index(item: Spec) -> int:
    """Return the index of the panel that a trace or a shape is in."""
    reference = item.get("xaxis") or item.get("xref") or item.get("subplot") or "x"
    return int("".join(filter(str.isdigit, reference)) or 1) - 1


def _draw(
    figure: go.Figure, size: tuple[float, float], scale: float, legend_columns: int
) -> Figure:
    (layout, traces), panels = drawable(figure), _panels(figure)

    def place(item: Spec) -> int:
        number = panel_index(item)
        return panels["places"].get(number, number if number < len(panels["titles"]) else 0)

    by_panel: dict[int, list[Spec]] = {}
    for each in traces:
        by_panel.setdefault(place(each), []).append(each)
    notes = [
        note
        for note in layout.get("annotations", ())
        if note.get("text") and note["text"] not in panels["titles"]
    ]
    canvas = Figure(size, layout="constrained")
    rows = math.ceil(len(panels["titles"]) / panels["columns"])
    if title := figure.layout.title.text:
        canvas.suptitle(unescape(title))
    legend: dict[str, Any] = {}
    for index, title in enumerate(panels["titles"]):
        own = by_panel.get(index, [])
        polar = any(trace["type"] == "barpolar" for trace in own)
        axes = canvas.add_subplot(rows, panels["columns"], index + 1, polar=polar)
        axes.set_title(unescape(title))
        by_y_axis: dict[str, list[Spec]] = {}
        for trace in own:
            by_y_axis.setdefault(trace.get("yaxis", "y"), []).append(trace)
        for y_name, group in by_y_axis.items():
            x_axis = layout.get(group[0].get("xaxis", "x").replace("x", "xaxis"), {})
            y_axis = layout.get(y_name.replace("y", "yaxis"), {})
            target = axes.twinx() if y_axis.get("overlaying") else axes
            panel = _Panel(target, x_axis, y_axis, group, scale, layout.get("barmode", "group"))
            for trace in group:
                handle = panel.draw(trace)
                if trace.get("name") and trace.get("showlegend", True) and handle is not None:
                    legend.setdefault(unescape(trace["name"]), handle)
            if not polar:
                panel.finish()
            if target is axes:
                for shape in (s for s in layout.get("shapes", ()) if place(s) == index):
                    panel.shape(shape)
                for note in (n for n in notes if place(n) == index and not _is_on_paper(n)):
                    panel.annotate(note)
    for note in filter(_is_on_paper, notes):
        _annotate_paper(canvas, note)
    if legend and layout.get("showlegend", True):
        columns = min(
            legend_columns, max(round(size[0] * 7 / scale / (max(map(len, legend)) + 6)), 1)
        )
        canvas.legend(
            list(legend.values()),
            list(legend),
            loc="outside upper center",
            ncols=columns,
            frameon=False,
            title=unescape(layout.get("legend", {}).get("title", {}).get("text", "")) or None,
        )
    # With its layout engine still in place, saving would draw the whole figure twice.
    ConstrainedLayoutEngine().execute(canvas)
    canvas.set_layout_engine(None)
    return canvas


def _is_on_paper(note: Spec) -> bool:
    return note.get("xref") == note.get("yref") == "paper"


def _annotate_paper(canvas: Figure, note: Spec) -> None:
    """Write an annotation whose place is a share of the whole plot, as a subplot's title is."""
    cells = [axes.get_subplotspec() for axes in canvas.axes]
    rows, columns, *_ = cells[0].get_geometry() if cells[0] else (1, 1)
    x, y, text = note.get("x", 0.5), note.get("y", 0.5), unescape(note["text"])
    if note.get("yanchor") == "bottom" and note.get("xanchor") == "center" and 0 <= x < 1:
        index = min(max(round((1 - y) * rows), 0), rows - 1) * columns + int(x * columns)
        at = (a for a, cell in zip(canvas.axes, cells, strict=True) if cell and cell.num1 == index)
        next(at, canvas.axes[0]).set_title(text)
    else:
        x, y = (0.1 + 0.85 * min(max(share, 0), 1) for share in (x, y))
        canvas.text(x, y, text, ha="center", va="center", rotation=-note.get("textangle", 0))


class _Panel:
    def __init__(
        self, axes: Any, x_axis: Spec, y_axis: Spec, traces: list[Spec], scale: float, barmode: str
    ) -> None:
        self._axes, self._scale, self._barmode = axes, scale, barmode
        self._stacked: dict[tuple[float, bool], float] = {}  # Each stack of bars has its height.
        self._specs = {"x": x_axis, "y": y_axis}
        self._last_y = np.zeros(0)  # A band is filled down to the scatter trace before it.
        self._bars = [trace for trace in traces if trace["type"] == "bar"]
        self._dated = {
            name
            for name, spec in self._specs.items()
            if spec.get("type") != "category"
            and any(_is_date(value) for trace in traces for value in trace.get(name, ())[:1])
        }
        self._categories = {
            name: list(dict.fromkeys(value for trace in traces for value in trace.get(name, ())))
            for name, spec in self._specs.items()
            if spec.get("type") == "category"
            or (
                name not in self._dated
                and any(isinstance(v, str) for trace in traces for v in trace.get(name, ())[:1])
            )
        }

    def draw(self, trace: Spec) -> Any:
        """Draw a trace, and return the artist that stands for it in a legend."""
        return getattr(self, f"_{trace['type']}")(trace)

    def finish(self) -> None:
        for name, spec in self._specs.items():
            axis = getattr(self._axes, f"{name}axis")
            axis.set_label_text(unescape(spec.get("title", {}).get("text") or ""))
            axis.set_visible(spec.get("visible", True))
            log = spec.get("type") == "log"
            if log:
                self._axes.set(**{f"{name}scale": "log"})
            if name in self._categories:
                self._label_ticks(axis, range(len(self._categories[name])), self._categories[name])
                self._axes.set(**{f"{name}lim": (-0.6, len(self._categories[name]) - 0.4)})
            elif name in self._dated:
                axis.set_major_locator(locator := dates.AutoDateLocator())
                axis.set_major_formatter(dates.ConciseDateFormatter(locator))
            elif "tickvals" in spec:
                self._label_ticks(axis, spec["tickvals"], spec.get("ticktext", spec["tickvals"]))
            else:
                axis.grid(spec.get("showgrid", True))
                # matplotlib's own labels for a log axis are TeX, which is switched off here.
                axis.set_major_formatter(_short_number)
                if log:
                    low, high = axis.get_view_interval()
                    is_narrow = high < 30 * low
                    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
                    axis.set_minor_formatter(ticker.NullFormatter())
                else:
                    axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
            if spec.get("rangemode") == "tozero" and not log:
                low, high = axis.get_view_interval()
                self._axes.set(**{f"{name}lim": (min(low, 0), max(high, 0))})
            if "range" in spec:
                ends = [end if end is None else self._place(name, end) for end in spec["range"]]
                limits = [10**end if log and end is not None else end for end in ends]
                self._axes.set(**{f"{name}lim": limits})
            if spec.get("autorange") == "reversed":
                axis.set_inverted(True)
            if spec.get("scaleanchor"):
                self._axes.set_aspect("equal")
        if self._specs["y"].get("overlaying"):
            self._axes.grid(False)
            self._axes.spines["right"].set_visible(True)

    def _label_ticks(self, axis: Any, places: Any, labels: Any) -> None:
        texts = [unescape(str(label).replace("<br>", "\n")) for label in labels]
        per_panel = 60 // self._axes.get_subplotspec().get_geometry()[1]
        crowded = axis.axis_name == "x" and len(texts) * max(map(len, texts), default=0) > per_panel
        axis.set_ticks(list(places), texts, **({"rotation": 30, "ha": "right"} if crowded else {}))

    def _values(self, trace: Spec, name: str) -> np.ndarray:
        if name in self._categories:
            return np.array([self._categories[name].index(value) for value in trace[name]], float)
        if name in self._dated:
            return np.array(dates.date2num(pd.to_datetime(list(trace[name])).to_numpy()))
        return np.array(trace[name], dtype=float)

    def _place(self, name: str, value: Any) -> float:
        is_number = isinstance(value, int | float)
        return value if is_number else float(self._values({name: [value]}, name)[0])

    def _errors(self, trace: Spec) -> dict[str, Any]:
        bars = {name: trace.get(f"error_{name}", {}) for name in "xy"}
        return {
            f"{name}err": np.array([bar.get("arrayminus", bar["array"]), bar["array"]], float)
            for name, bar in bars.items()
            if "array" in bar
        }

    def _transform(self, item: Spec) -> Any:
        """Return the coordinates of a shape or annotation: the data's, or shares of the panel."""
        axes = self._axes
        x, y = (bool(re.search("domain|paper", item.get(f"{name}ref", ""))) for name in "xy")
        if x == y:
            return axes.transAxes if x else axes.transData
        return axes.get_yaxis_transform() if x else axes.get_xaxis_transform()

    def shape(self, shape: Spec) -> None:
        if shape.get("type") not in ("line", "rect"):
            return
        x, y = ([self._place(name, shape[f"{name}{end}"]) for end in "01"] for name in "xy")
        line = shape.get("line", {})
        style = {"transform": self._transform(shape), "alpha": shape.get("opacity")}
        if shape["type"] == "rect":
            colour = _colour(shape.get("fillcolor", "rgba(0,0,0,0)"))
            edge = {"edgecolor": _colour(line.get("color"))}
            style |= edge | {"linewidth": line.get("width", 2) * self._scale}
            self._axes.fill([*x, *x[::-1]], np.repeat(y, 2), facecolor=colour, **style)
        else:
            self._axes.plot(
                x,
                y,
                color=_colour(line.get("color")),
                linestyle=_DASHES.get(line.get("dash", ""), "-"),
                linewidth=line.get("width", 2) * self._scale,
                **style,
            )

    def annotate(self, note: Spec) -> None:
        middle = {"auto": "center", "middle": "center"}
        across, up = (note.get(f"{name}anchor", "auto") for name in "xy")
        self._axes.text(
            *(self._place(name, note.get(name, 0)) for name in "xy"),
            unescape(note["text"]),
            transform=self._transform(note),
            ha=middle.get(across, across),
            va=middle.get(up, up),
        )

    def _scatter(self, trace: Spec) -> Any:
        line, marker, mode = trace.get("line", {}), trace["marker"], trace["mode"]
        x, y = self._values(trace, "x"), self._values(trace, "y")
        size, dots = marker.get("size", 6), _colour(marker["color"])
        is_uniform = isinstance(marker["color"], str) and np.ndim(size) == 0
        colour = _colour(line.get("color")) if "color" in line or isinstance(dots, list) else dots
        shade = _colour(trace["fillcolor"]) if "fillcolor" in trace else to_rgba(colour, 0.5)
        fill = {"color": shade, "linewidth": 0}
        if trace.get("fill") == "toself":
            self._axes.fill(x, y, **fill)
        elif trace.get("fill") == "tonexty" and len(y) == len(self._last_y):
            self._axes.fill_between(x, self._last_y, y, **fill)
        elif trace.get("fill") in ("tozeroy", "tonexty"):
            self._axes.fill_between(x, 0, y, **fill)
        self._last_y = y
        symbol = str(marker.get("symbol", ""))
        shape = _SYMBOLS.get(symbol.removesuffix("-open"), "o")
        drawn = self._axes.errorbar(
            x,
            y,
            **self._errors(trace),
            color=colour,
            alpha=trace.get("opacity", marker.get("opacity")),
            linestyle=_DASHES.get(line.get("dash", ""), "-") if "lines" in mode else "none",
            linewidth=line.get("width", 2) * self._scale,
            drawstyle="steps-post" if line.get("shape") == "hv" else "default",
            marker=shape if "markers" in mode and is_uniform else None,
            markersize=size * self._scale if is_uniform else None,
            markerfacecolor="none" if symbol.endswith("-open") or not is_uniform else dots,
            markeredgecolor=dots if is_uniform else None,
            markeredgewidth=self._scale,
            elinewidth=(trace.get("error_x") or trace.get("error_y") or {}).get("thickness", 2)
            * self._scale,
        )
        if "text" in mode:
            texts = trace.get("text", "")
            texts = [texts] * len(x) if isinstance(texts, str) else texts
            for *place, text in zip(x, y, texts, strict=False):
                ink = _colour(trace.get("textfont", {}).get("color"))
                self._axes.text(*place, unescape(str(text)), ha="center", va="center", color=ink)
        if "markers" in mode and not is_uniform:
            # plotly.express gives sizes as areas, in units of `sizeref`.
            areas = np.array(size, float) ** (1 if marker.get("sizemode") == "area" else 2)
            areas = areas / marker.get("sizeref", 1) * self._scale**2
            return self._axes.scatter(x, y, s=areas, color=dots, marker=shape)
        return drawn.lines[0]

    def _bar(self, trace: Spec) -> Any:
        along, up = "yx" if trace.get("orientation") == "h" else "xy"
        places, heights = self._values(trace, along), self._values(trace, up)
        gaps = np.diff(np.unique(places))
        width = 0.8 * (1 if along in self._categories or not len(gaps) else gaps.min())
        bases = np.zeros(len(places))
        if self._barmode == "group":
            width /= len(self._bars)
            turn = next(n for n, bar in enumerate(self._bars) if bar is trace)
            places = places + (turn - (len(self._bars) - 1) / 2) * width
        elif self._barmode != "overlay":
            for n, (place, height) in enumerate(zip(places, np.nan_to_num(heights), strict=True)):
                stack = place, self._barmode == "relative" and height < 0
                bases[n] = self._stacked.get(stack, 0)
                self._stacked[stack] = bases[n] + height
        return (self._axes.barh if along == "y" else self._axes.bar)(
            places,
            heights,
            trace.get("width", width),
            bases,
            color=_colour(trace["marker"]["color"]),
            alpha=trace.get("opacity", trace["marker"].get("opacity")),
            error_kw={"linewidth": self._scale, "ecolor": "#444444"},
            **self._errors(trace),
        )

    def _heatmap(self, trace: Spec) -> None:
        z = np.array(trace["z"], dtype=float)
        x = self._values(trace, "x") if "x" in trace else np.arange(z.shape[1])
        y = self._values(trace, "y") if "y" in trace else np.arange(z.shape[0])
        stops = [(place, _colour(colour)) for place, colour in trace.get("colorscale", ())]
        colours = LinearSegmentedColormap.from_list("", stops) if stops else None
        mesh = self._axes.pcolormesh(
            _edges(x), _edges(y), z, cmap=colours, vmin=trace.get("zmin"), vmax=trace.get("zmax")
        )
        if trace.get("showscale", True):
            label = trace.get("colorbar", {}).get("title", {}).get("text", "")
            self._axes.figure.colorbar(mesh, ax=self._axes, label=unescape(label))

    def _barpolar(self, trace: Spec) -> Any:
        return self._axes.bar(
            np.radians(trace["theta"]),
            trace["r"],
            np.radians(trace.get("width", 360 / len(trace["theta"]))),
            color=_colour(trace.get("marker", {}).get("color")),
            alpha=trace.get("opacity"),
        )


def _edges(centres: np.ndarray) -> np.ndarray:
    halves = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.append(
        centres - np.append(halves[0], halves)[: len(centres)], centres[-1] + halves[-1]
    )


@functools.cache
def _css_colour(colour: str) -> Any:
    if not colour.startswith(("rgb", "hsl")):
        return colour
    parts = [float(part) for part in re.findall(r"[\d.]+", colour)]
    if colour.startswith("hsl"):
        return (*colorsys.hls_to_rgb(parts[0] / 360, parts[2] / 100, parts[1] / 100), *parts[3:])
    return (*(part / 255 for part in parts[:3]), *parts[3:])


def _colour(colour: Any) -> Any:
    if colour is None or isinstance(colour, str):
        return _css_colour(colour or "#444444")
    return [_css_colour(one) for one in colour]


def _is_date(value: Any) -> bool:
    is_text = isinstance(value, str) and bool(_DATE.fullmatch(value))
    return is_text or isinstance(value, datetime.date | np.datetime64)


def _short_number(value: float, position: int) -> str:
    for size, suffix, start in ((1e6, "M", 1e6), (1e3, "k", 1e3)):
        if abs(value) >= start:
            return f"{value / size:g}{suffix}".replace("-", "−")
    return f"{round(value, 10):zg}".replace("-", "−")
