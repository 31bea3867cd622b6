"use strict";

const { curves, scores, fixed, timelines } = JSON.parse(document.getElementById("figures").textContent);
const controls = document.getElementById("controls");
const setChoice = document.getElementById("set");
const runChoices = new Map([...document.querySelectorAll("#runs [data-run]")].map((box) => [+box.dataset.run, box]));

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
  if (runChoices.size && !runChoices.get(run).checked) return false;
  if (set === undefined || !setChoice) return true;
  return setChoice.value ? set === chart.sets[setChoice.value] : !runChoices.size || set === null;
}

function secondHalf(data) {
  const middle = Math.max(...data.map((trace) => trace.x.at(-1))) / 2;
  return data.map((trace) => {
    const late = (values) => values.filter((_, index) => trace.x[index] >= middle);
    return { ...trace, x: late(trace.x), y: late(trace.y), customdata: late(trace.customdata) };
  });
}

function drawCurves(chart) {
  const byTokens = (chart.axis ?? controls?.elements.axis?.value) === "tokens";
  const isLog = controls?.elements.log.checked && ["loss", "validation_loss", "grad_norm"].includes(chart.id);
  const value = `%{y:${chart.id === "mfu" ? ".1%" : chart.id === "tokens_per_second" ? ".4~s" : ".5~g"}}`;
  const step = ` at step %{${byTokens ? "customdata" : "x"}:,}`;
  const hover = (trace) => value + (trace.text ? "%{text}" : "") + step + (trace.name ? "" : "<extra></extra>");
  const data = chart.data.filter((trace) => isShown(chart, trace.meta)).map(({ meta, ...trace }) => ({
    marker: { size: 5 },
    ...trace,
    ...(byTokens && { x: trace.customdata, customdata: trace.x }),
    ...(!trace.hoverinfo && { hovertemplate: hover(trace) }),
  }));
  const layout = styled({
    showlegend: false,
    ...chart.layout,
    xaxis: { ...chart.layout.xaxis, title: { text: byTokens ? "tokens" : "step", standoff: 4, font: { size: 11 } } },
    yaxis: { ...chart.layout.yaxis, type: isLog ? "log" : "linear" },
    legend: { x: 1, xanchor: "right", y: 0.92, bgcolor: "#ffffffcc" },
    hovermode: "closest",
    hoverdistance: 60,
  });
  const isLate = controls?.elements.late.checked && curves.includes(chart);
  return Plotly.react(chart.id, isLate ? secondHalf(data) : data, layout, config);
}

function drawFixed([id, { data, layout }]) {
  const whole = styled({
    ...layout,
    ...(layout.yaxis2 && { yaxis2: { ...axis, ticklabelstandoff: 4, showgrid: false, ...layout.yaxis2 } }),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
  });
  return Plotly.newPlot(id, data, whole, config);
}

function drawTimeline({ data, layout }, index) {
  const whole = styled({
    ...layout,
    margin: { l: 72, r: TOOLBAR_PIXELS, t: layout.showlegend ? 24 : 8, b: 38 },
    xaxis: { ...layout.xaxis, nticks: Math.min(10, Math.ceil(innerWidth / 110)) },
    yaxis2: { ...axis, ticklabelstandoff: 4, ...layout.yaxis2 },
    ...(layout.yaxis3 && { yaxis3: { ...axis, ticklabelstandoff: 4, ...layout.yaxis3 } }),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  });
  return Plotly.newPlot(`timeline-${index}`, data, whole, config);
}

const drawChosen = () => [...curves, ...scores].map(drawCurves);
document.addEventListener("change", ({ target }) => {
  if (target.id === "all") runChoices.forEach((box) => (box.checked = target.checked));
  drawChosen();
});
Promise.all([...Object.entries(fixed).map(drawFixed), ...drawChosen(), ...timelines.map(drawTimeline)]).then(() => {
  document.body.dataset.drawn = "yes";
});
