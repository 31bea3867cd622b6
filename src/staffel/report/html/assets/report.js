"use strict";

const { curves, timelines } = JSON.parse(document.getElementById("figures").textContent);
const controls = document.getElementById("controls");
const setChoice = document.getElementById("set");
const runChoices = [...document.querySelectorAll("#runs input")];

// Named one by one, since plotly's own choice has a button that uploads the chart.
const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
// The toolbar stands in the right margin, so that it covers nothing.
const TOOLBAR_PIXELS = 30;
const axis = { gridcolor: "#edf0f4", linecolor: "#d0d6df", zeroline: false, automargin: true, exponentformat: "B" };

function styled(layout) {
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5f6b7c" },
    margin: { l: 40, r: TOOLBAR_PIXELS, t: 8, b: 34 },
    modebar: { orientation: "v", bgcolor: "#ffffff00", color: "#8a94a3", activecolor: "#2563c9" },
    hoverlabel: { namelength: -1, align: "left", bgcolor: "#ffffff", bordercolor: "#d0d6df", font: { color: "#1c2430" } },
    ...layout,
    xaxis: { ...axis, showline: true, tickangle: 0, ...layout.xaxis },
    yaxis: { ...axis, ticklabelstandoff: 4, labelalias: { "0e+0": "0" }, ...layout.yaxis },
  };
}

function isShown(chart, { run, set }) {
  if (runChoices.length && !runChoices[run].checked) return false;
  if (set === undefined || !setChoice) return true;
  return setChoice.value ? set === chart.sets[setChoice.value] : !runChoices.length || set === null;
}

function drawCurves(chart) {
  const byTokens = controls.elements.axis?.value === "tokens";
  const isLog = controls.elements.log.checked && ["loss", "validation_loss", "grad_norm"].includes(chart.id);
  const value = `%{y:${chart.id === "mfu" ? ".1%" : chart.id === "tokens_per_second" ? ".4~s" : ".5~g"}}`;
  const hover = `${value} at step %{${byTokens ? "customdata" : "x"}:,}`;
  const data = chart.data.filter((trace) => isShown(chart, trace.meta)).map(({ meta, ...trace }) => ({
    ...trace,
    ...(byTokens && { x: trace.customdata, customdata: trace.x }),
    ...(!trace.hoverinfo && { hovertemplate: hover + (trace.name ? "" : "<extra></extra>") }),
    marker: { size: 5 },
  }));
  const layout = styled({
    ...chart.layout,
    xaxis: { title: { text: byTokens ? "tokens" : "step", standoff: 4, font: { size: 11 } } },
    yaxis: { ...chart.layout.yaxis, type: isLog ? "log" : "linear" },
    legend: { x: 1, xanchor: "right", y: 0.92, bgcolor: "#ffffffcc" },
    hovermode: "closest",
    hoverdistance: 60,
  });
  return Plotly.react(chart.id, data, layout, config);
}

function drawTimeline({ data, layout }, index) {
  const whole = styled({
    ...layout,
    margin: { l: 72, r: TOOLBAR_PIXELS, t: layout.showlegend ? 24 : 8, b: 38 },
    xaxis: { ...layout.xaxis, nticks: Math.min(10, Math.ceil(innerWidth / 110)) },
    yaxis2: { ...axis, ticklabelstandoff: 4, ...layout.yaxis2 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  });
  return Plotly.newPlot(`timeline-${index}`, data, whole, config);
}

document.addEventListener("change", () => curves.forEach(drawCurves));
Promise.all([...curves.map(drawCurves), ...timelines.map(drawTimeline)]).then(() => {
  document.body.dataset.drawn = "yes";
});
