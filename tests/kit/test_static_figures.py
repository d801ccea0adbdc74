import io

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
import plotly.io as pio
import pytest
from fontTools import subset
from PIL import Image
from plotly.subplots import make_subplots

from labkit.errors import InputError, InputWarning
from labkit.reports import save_figure, static
from labkit.reports.canvas import add, new_figure
from labkit.reports.chart import Chart
from labkit.reports.drawable import left_out

RED = "rgb(255, 0, 0)"


@pytest.mark.parametrize(
    ("trace", "options"),
    [
        (go.Scatter(x=[0, 1], y=[1, 2], mode="lines", line={"color": RED, "width": 6}), {}),
        (go.Bar(x=["$a_$", "b"], y=[1, 2], marker_color=RED), {}),
        (go.Heatmap(z=[[0, 1]], colorscale=[[0, "white"], [1, RED]], showscale=False), {}),
        (go.Barpolar(theta=[0, 90], r=[1, 2], marker_color=RED), {"polar": True}),
        (go.Bar(x=[1, 2], y=[1, 2], marker_color=RED), {"second_y_title": "right"}),
    ],
)
def test_a_trace_is_drawn_in_its_own_panel_and_saved_with_its_data(tmp_path, trace, options):
    figure = new_figure("x", "y", ["left", "right"], **options)
    add(figure, trace, 1, second_y="second_y_title" in options)
    pixels = np.array(Image.open(io.BytesIO(static.png(figure))).convert("RGB"), int)
    left, right = np.array_split((pixels[..., 0] > 200) & (pixels[..., 1] < 60), [400], axis=1)
    assert left.sum() == 0 < right.sum()
    chart = Chart("a/b", "", figure)
    chart.save(tmp_path)
    assert sorted(file.name for file in tmp_path.glob("a*")) == ["a_b.csv", "a_b.pdf"]
    assert chart.data()["panel"].tolist() == ["right", "right"]


def test_a_log_axis_is_labelled_with_plain_numbers():
    figure = go.Figure(go.Scatter(x=[1e-4, 0.1], y=[1, 2])).update_xaxes(type="log")
    with static._style(9, figure):
        drawn = static._draw(figure, (6, 4), scale=1, legend_columns=1)
        drawn.draw_without_rendering()
    labels = {label.get_text() for label in drawn.axes[0].get_xticklabels(which="both")}
    assert {"0.001", "0.01"} <= labels and not any("$" in label for label in labels)


def pixels_of(figure):
    save_figure(figure, "figure.png")
    return np.array(Image.open("figure.png").convert("RGB"), int)


def red_in(pixels):
    return (pixels[..., 0] > 200) & (pixels[..., 1] < 60)


DAYS = pd.DataFrame({"day": pd.date_range("2025-01-01", periods=3), "n": [1, 3, 2], "k": [*"aab"]})
ONLY_RED = {"color_discrete_sequence": [RED]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: go.Figure(go.Scattergl(y=[1, 2], line_color="hsl(0, 100%, 50%)"), {"meta": "mine"}),
        lambda: go.Figure(go.Scatter(y=[1, 2], marker={"color": [RED, RED], "size": [9, 20]})),
        lambda: px.line(DAYS, x="day", y="n", **ONLY_RED).add_hline(2, annotation_text="two"),
        lambda: px.bar(DAYS, x="n", y="k", orientation="h", **ONLY_RED),
        lambda: px.scatter(DAYS, y="n", color="n", size="n", color_continuous_scale=[RED, RED]),
        lambda: px.histogram(DAYS, x="n", **ONLY_RED),
        lambda: pio.from_json(
            px.imshow(np.eye(2), color_continuous_scale=["white", RED]).to_json()
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:figure.png is drawn without")
def test_an_ordinary_plotly_figure_is_drawn(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    assert red_in(pixels_of(make())).sum() > 100


def test_restyling_is_kept_or_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figure = make_subplots(1, 2).add_bar(y=[1], marker_color=RED, row=1, col=2)
    figure.add_bar(y=[1], marker_color="blue", row=1, col=2)
    figure.update_layout(barmode="stack", width=600, height=300, paper_bgcolor="black")
    with pytest.warns(InputWarning, match="without layout.xaxis2.tickangle. plotly"):
        pixels = pixels_of(figure.update_layout(xaxis2_tickangle=45))
    rows, columns = np.nonzero(red_in(pixels))
    assert pixels.shape[:2] == (390, 780) and pixels[0, 0].sum() < 30
    assert columns.min() > 390 and rows.min() > 170  # It is the lower half of the second panel.

    ours = new_figure("x", "y")
    add(ours, go.Scatter(x=[1], y=[1], name="a"))
    assert left_out(ours) == []
    with pytest.raises(InputError, match="can't draw a pie trace"):
        save_figure(go.Figure(go.Pie(values=[1, 2])), "pie.pdf")
    assert not list(tmp_path.glob("*pie*"))


@pytest.mark.parametrize(("title", "needs_whole_font"), [("Loss − 1", False), ("Loss λ", True)])
def test_a_pdf_is_cut_from_the_whole_font_only_for_a_rare_character(
    tmp_path, monkeypatch, title, needs_whole_font
):
    opened, load = [], subset.load_font
    save_figure(go.Figure(go.Bar(y=[1])), tmp_path / "first.pdf")  # This makes the small font.
    monkeypatch.setattr(
        subset, "load_font", lambda file, *a, **k: opened.append(str(file)) or load(file, *a, **k)
    )
    save_figure(go.Figure(go.Bar(y=[1]), {"title": title}), tmp_path / "figure.pdf")
    assert any("labkit-dejavu" in name for name in opened)
    assert any(name.endswith("DejaVuSans.ttf") for name in opened) == needs_whole_font
