// The curves. They share one zoom, one choice of scale and one filter.

const view = { steps: null, log: false };
const curveBoxes = [];
const MULTIPLICATIVE = /(^|[/_])(ppl|perplexity|loss_scale)$/;

const allSteps = (() => {
  const ends = data.charts.flatMap(({ series }) => series.flatMap(({ x }) => [x[0], x.at(-1)]));
  const [first, last] = [Math.min(...ends), Math.max(...ends)];
  const margin = (last - first) / 60 || 1;
  return [first - margin, last + margin];
})();

function zoomTo(steps) {
  view.steps = steps;
  find("#reset").disabled = !steps;
  repaint(curveBoxes);
}

// Plotly fits an axis to all of a curve, and a zoom needs it fitted to the part in view.
function heightsInView(series, log) {
  if (!view.steps) return undefined;
  const [from, to] = view.steps;
  let [low, high] = [Infinity, -Infinity];
  for (const { x, y } of series) {
    y.forEach((value, i) => {
      const seen = (x[i + 1] ?? x[i]) >= from && (x[i - 1] ?? x[i]) <= to;
      if (!seen || value === null || (log && value <= 0)) return;
      const height = log ? Math.log10(value) : value;
      [low, high] = [Math.min(low, height), Math.max(high, height)];
    });
  }
  return low < high ? [low - (high - low) / 16, high + (high - low) / 16] : undefined;
}

// On a small chart, a tick at every 2 and 5 of several decades would crowd the axis.
function decadesApart(series) {
  const positive = series.flatMap(({ y }) => y.filter((value) => value > 0));
  const decades = Math.log10(Math.max(...positive)) - Math.log10(Math.min(...positive));
  return decades >= 2 ? Math.ceil(decades / 4) : undefined;
}

function upright(step, color, dash) {
  const line = { color, dash, width: 1 };
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, layer: "below" };
}

function labelOf(series, wide) {
  const parts = [several && data.runs[series.run].name, (wide || !several) && series.key];
  return parts.filter(Boolean).join(": ") + (series.unit ? ` (${series.unit})` : "");
}

function colourOf(series, index, wide) {
  return several ? series.run : wide ? index : 0;
}

function curveTraces(series, index, wide) {
  const color = seriesColour(colourOf(series, index, wide));
  const { x, y, nonfinite } = series;
  // A value between two gaps has no line to stand on.
  const alone = (i) => (y[i - 1] ?? null) === null && (y[i + 1] ?? null) === null;
  const size = y.map((_, i) => (alone(i) || y.length <= 24 ? 5 : 0));
  const name = inert(shortened(labelOf(series, wide), 48));
  const curve = {
    x, y, name,
    mode: size.some(Boolean) ? "lines+markers" : "lines",
    marker: { color, size, opacity: 1, line: { width: 0 } },
    line: { color, width: y.length > 600 ? 1 : 1.8, dash: several && series.heldOut ? "dot" : "solid" },
    hovertemplate: several || wide ? "%{y:.6~g}" : "%{y:.6~g}<extra></extra>",
  };
  const crosses = {
    x: nonfinite, y: nonfinite.map(() => 0.96), yaxis: "y2", name,
    mode: "markers",
    marker: { symbol: "x", size: 8, color: theme("error") },
    hovertemplate: "NaN or inf<extra></extra>",
  };
  return nonfinite.length ? [curve, crosses] : [curve];
}

function drawCurves(box, series, wide) {
  const restarts = [...new Set(series.flatMap(({ run }) => data.runs[run].restarts))];
  const alarms = series.flatMap(({ run, key }) => data.runs[run].alarms.filter((a) => a.key === key));
  const wantsLog = view.log || series.every(({ key }) => MULTIPLICATIVE.test(key));
  const log = wantsLog && series.some(({ y }) => y.some((value) => value > 0));
  const [from, to] = view.steps ?? allSteps;
  const heights = heightsInView(series, log);
  // Labels stand above the chart, and one that would run into its neighbour is left out.
  const labelled = alarms
    .filter(({ step }) => wide && from <= step && step <= to)
    .sort((a, b) => a.step - b.step)
    .filter(({ step }, i, all) => !i || (step - all[i - 1].step) / (to - from) > 70 / box.clientWidth);
  const isNew = !box.layout;
  plot(box, series.flatMap((one, index) => curveTraces(one, index, wide)), {
    margin: { l: 44, r: 10, t: wide && alarms.length ? 20 : 8, b: 24 },
    hovermode: "x unified",
    dragmode: matchMedia("(pointer: coarse)").matches && !wide ? false : "zoom",
    xaxis: axis({
      range: [from, to], autorange: false, fixedrange: false, showgrid: false, showline: true,
      hoverformat: ",d", spikethickness: 1, spikecolor: theme("soft"), nticks: wide ? 12 : 6,
    }),
    yaxis: axis({
      type: log ? "log" : "linear", range: heights, autorange: !heights, nticks: wide ? 7 : 5,
      minorloglabels: "complete", dtick: log && !wide && !heights ? decadesApart(series) : undefined,
      exponentformat: series.some(({ y }) => y.some((value) => Math.abs(value) >= 1)) ? "SI" : "e",
    }),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: [
      ...restarts.map((step) => upright(step, theme("soft"), "dash")),
      ...alarms.map(({ step, severity }) => upright(step, theme(severity), "solid")),
    ],
    annotations: labelled.map((alarm) => ({
      x: alarm.step, yref: "paper", y: 1, yanchor: "bottom", text: alarm.kind, showarrow: false, font: { color: theme(alarm.severity) },
    })),
  });
  if (!isNew) return;
  box.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) zoomTo([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
  });
  box.on("plotly_doubleclick", () => zoomTo(null));
}

function curveCard(title, series, beside, wide = false) {
  const figure = card(title, beside);
  const box = find(".plot", figure);
  figure.classList.toggle("wide", wide);
  curveBoxes.push(box);
  whenNear(box, () => drawCurves(box, series, wide));
  return figure;
}

function legendOf(series) {
  const entry = (label, colour, style) => {
    const line = element("i");
    Object.assign(line.style, { color: `var(--${colour})`, borderTopStyle: style });
    return element("span", {}, line, label);
  };
  const entries = series.map((one, index) => {
    const style = several && one.heldOut ? "dotted" : "solid";
    return entry(labelOf(one, true), `series-${colourOf(one, index, true) % 8}`, style);
  });
  if (data.runs.some((run) => run.restarts.length)) entries.push(entry("restart", "soft", "dashed"));
  if (series.some((one) => one.nonfinite.length)) {
    entries.push(element("span", {}, element("span", { style: "color: var(--error)" }, "× "), "NaN or inf"));
  }
  return element("span", { className: "legend" }, ...entries);
}

function addCurves() {
  const charts = find("#charts");
  if (data.losses.length) charts.append(curveCard("Loss", data.losses, legendOf(data.losses), true));
  for (const group of ["Training", "Validation", "Epochs", "More"]) {
    const cards = data.charts.filter((chart) => chart.group === group).map(({ key, series }) => {
      const last = several ? "" : `${series[0].last} ${series[0].unit}`;
      const figure = curveCard(key, series, element("span", { className: "last" }, last));
      figure.dataset.key = key;
      return figure;
    });
    if (!cards.length) continue;
    const grid = element("div", { className: "grid" }, ...cards);
    const summary = element("summary", {}, `${group} (${cards.length})`);
    const open = ["Training", "Validation"].includes(group) && cards.length <= 48;
    charts.append(element("details", { open, ontoggle: () => paint() }, summary, grid));
  }
  const notes = [
    data.charts.some((chart) => chart.series.some((one) => one.thinned)) &&
      "Long curves are thinned to the lowest and highest value of each stretch.",
    data.leftOut && `${whole(data.leftOut)} more keys have no chart; “truetally export” has them all.`,
    !data.charts.length && "There is nothing to draw yet.",
  ];
  charts.append(element("p", { className: "hint" }, notes.filter(Boolean).join(" ")));
}

find("#reset").onclick = () => zoomTo(null);
find("#log").onclick = ({ target }) => {
  view.log = !view.log;
  target.setAttribute("aria-pressed", view.log);
  repaint(curveBoxes);
};
find("#filter").oninput = ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const group of document.querySelectorAll("#charts details")) {
    const cards = [...group.querySelectorAll("figure")];
    for (const figure of cards) figure.hidden = !figure.dataset.key.toLowerCase().includes(wanted);
    group.hidden = cards.every((figure) => figure.hidden);
    group.open ||= Boolean(wanted);
  }
};
for (const link of document.querySelectorAll("a[data-step]")) {
  link.onclick = () => {
    const steps = (data.losses[0] ?? data.charts[0]?.series[0])?.x ?? [0];
    const reach = (steps.at(-1) - steps[0]) * Math.max(1 / 20, Math.min(0.5, 8 / steps.length)) || 1;
    const step = Number(link.dataset.step);
    zoomTo([Math.max(0, step - reach), step + reach]);
  };
}
addCurves();
