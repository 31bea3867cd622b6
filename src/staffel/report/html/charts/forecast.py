"""Builds the charts of a ladder: a run against its forecast, and the rungs with their fit."""

from collections.abc import Iterator, Sequence

from staffel.report.comparison.result import Point
from staffel.report.html.charts.marks import (
    INK,
    Chart,
    Trace,
    as_text,
    axis_title,
    colour,
    error_bars,
    log_range,
    rounded,
)
from staffel.run.loss_forecast import LossEstimate, LossForecast
from staffel.spec.notation import format_count

_SHADE, _BAND = "#7c54c4", "#7c54c426"
_MOST_POINTS, _MOST_MARKERS = 300, 30


def forecast_chart(forecast: LossForecast, curve: Sequence[Point]) -> Chart:
    """Return the chart of a run's validation loss against the forecast. It leaves out the steep start of the curve."""
    start = min(estimate.tokens for estimate in (*forecast.by_length, forecast.final))
    start = min(start, forecast.final.tokens // 10) or 1
    points = [point for point in curve if point.tokens >= start] or curve[-1:]
    points = points[:: -(1 + len(points) // _MOST_POINTS)][::-1]
    run = {
        "name": "This run",
        **_coordinates([point.tokens for point in points], [point.validation_loss for point in points]),
        "mode": "lines+markers" if len(points) <= _MOST_MARKERS else "lines",
        "line": {"color": colour(0), "width": 1.6},
        "marker": {"size": 5},
    }
    return _chart([*_forecast_traces(forecast, "If it cooled down by then"), *([run] if points else [])])


def ladder_chart(forecast: LossForecast) -> Chart:
    """Return the chart of each size's final losses against its tokens, with the fit and the target's forecast."""
    data: list[Trace] = []
    for index, size in enumerate(sorted({rung.parameters for rung in forecast.rungs})):
        rungs = sorted((rung for rung in forecast.rungs if rung.parameters == size), key=lambda rung: rung.tokens)
        tokens, name, shade = [rung.tokens for rung in rungs], f"{format_count(size)} parameters", _size_colour(index)
        fit = _coordinates(tokens, [rung.fitted_loss for rung in rungs]) | {"name": f"Fit for {name}"}
        fit |= {"mode": "lines+markers", "line": {"color": shade, "width": 1.2}, "showlegend": False}
        fit["marker"] = {"symbol": "line-ew-open", "size": 12}
        measured = _coordinates(tokens, [rung.loss for rung in rungs]) | {"name": name, "mode": "markers"}
        measured |= {"marker": {"color": shade, "size": 7}, "text": [as_text(rung.name) for rung in rungs]}
        measured["hovertemplate"] += "<extra>%{text}</extra>"
        data += [fit | {"legendgroup": name}, measured | {"legendgroup": name}]
    return _chart([*data, *_forecast_traces(forecast, f"Target, {format_count(forecast.parameters)} parameters")])


def _size_colour(index: int) -> str:
    """Return a size's colour, which is never the forecast's."""
    shade = colour(index)
    return INK if shade == _SHADE else shade


def _forecast_traces(forecast: LossForecast, name_of_lengths: str) -> Iterator[Trace]:
    if forecast.by_length[1:]:
        lengths = forecast.by_length
        tokens = [estimate.tokens for estimate in lengths]
        outline = [*(estimate.high for estimate in lengths), *(estimate.low for estimate in reversed(lengths))]
        band = {"x": tokens + tokens[::-1], "y": rounded(outline), "mode": "none", "fill": "toself", "fillcolor": _BAND}
        yield band | {"hoverinfo": "skip", "showlegend": False, "legendgroup": "lengths"}
        line = {"mode": "lines", "line": {"color": _SHADE, "width": 1.4, "dash": "dash"}, "legendgroup": "lengths"}
        yield {"name": name_of_lengths, **_estimates(lengths), **line}
    final = forecast.final
    yield {
        "name": "Forecast",
        **_estimates([final]),
        "mode": "markers",
        "marker": {"color": _SHADE, "size": 10, "symbol": "diamond-open", "line": {"width": 2}},
        "error_y": error_bars([final.loss], [final.low], [final.high], _SHADE),
    }


def _estimates(estimates: Sequence[LossEstimate]) -> Trace:
    trace = _coordinates([estimate.tokens for estimate in estimates], [estimate.loss for estimate in estimates])
    ranges = [f"{estimate.low:.4f} to {estimate.high:.4f}" for estimate in estimates]
    return trace | {"text": ranges, "hovertemplate": trace["hovertemplate"] + "<br>range %{text}"}


def _coordinates(tokens: Sequence[int], losses: Sequence[float]) -> Trace:
    counts = list(map(format_count, tokens))
    return {
        "x": tokens,
        "y": rounded(losses),
        "customdata": counts,
        "hovertemplate": "%{y:.4f} at %{customdata} tokens",
    }


def _chart(data: list[Trace]) -> Chart:
    counts = [max(1, tokens) for trace in data for tokens in trace["x"]]
    low, high = min(counts), max(counts)
    multiples = (1, 2, 5) if high < 300 * low else (1,)
    ticks = [multiple * 10**power for power in range(16) for multiple in multiples]
    axis = {"type": "log", "range": log_range(low, high), "tickvals": ticks, "ticktext": list(map(format_count, ticks))}
    layout = {"xaxis": axis | {"title": axis_title("tokens")}, "yaxis": {"title": axis_title("validation loss")}}
    return {"data": data, "layout": layout | {"showlegend": True}}
