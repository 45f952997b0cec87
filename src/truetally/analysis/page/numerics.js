// The heat map of underflow or overflow, and one tensor's exponents against the formats' ranges.

const watched = data.runs.filter((run) => run.numerics);
const [runChoice, mapChoice, tensorChoice] = ["#numerics-run", "#heat select", "#exponents select"]
  .map((selector) => find(selector));
const [heatBox, exponentBox] = [find("#heat .plot"), find("#exponents .plot")];
const numerics = () => watched[runChoice.selectedIndex].numerics;
const peakOf = (cells) => cells.reduce((peak, cell) => Math.max(peak, cell ?? 0), 0);
const indexOfHighest = (numbers) => numbers.indexOf(Math.max(...numbers));
let chosenStep = Infinity;

function offer(select, labels) {
  select.replaceChildren(...labels.map((label) => element("option", {}, label)));
}

function drawHeat() {
  const map = numerics().maps[mapChoice.selectedIndex];
  const rows = map.layers.map((_, row) => row);
  const named = rows.filter((row) => row % Math.ceil(rows.length / 48) === 0);
  const letters = heatBox.clientWidth < 440 ? 16 : 38;
  heatBox.style.height = `${Math.max(400, 40 + 14 * named.length)}px`;
  const isNew = !heatBox.layout;
  const trace = {
    type: "heatmap", x: map.steps, y: rows, z: map.cells, hoverongaps: false,
    zmin: 0, zmax: Math.max(1, peakOf(map.cells.flat())), ygap: rows.length <= 60 ? 1 : 0,
    text: map.layers.map((layer) => map.steps.map(() => inert(shortened(layer, 60)))),
    hovertemplate: "%{text}<br>step %{x:,d}: %{z}%<extra></extra>",
    colorscale: [0, 0.2, 0.6, 1].map((place, index) => [place, theme(`heat-${index}`)]),
    colorbar: { thickness: 8, outlinewidth: 0, ticksuffix: "%", xpad: 4, ypad: 0 },
  };
  plot(heatBox, [trace], {
    xaxis: axis({ showgrid: false, title: { text: "step", standoff: 4 } }),
    yaxis: axis({
      tickvals: named, ticktext: named.map((row) => inert(shortened(map.layers[row], letters))),
      autorange: "reversed", showgrid: false, ticklabelstandoff: 4, tickfont: { size: 10 },
    }),
  });
  if (isNew) heatBox.on("plotly_click", ({ points: [cell] }) => chooseTensor(cell.y, cell.x));
}

// Multiplying by a scale before the cast moves the format's range the other way.
function rangesFor({ format, target, scales }) {
  const plain = data.formats.find(({ name }) => name === format);
  const [low, high] = scales;
  const ranges = data.formats.map((range) => ({ ...range, chosen: range === plain && !low && !high }));
  if (!plain || (!low && !high)) return ranges;
  const scaled = {
    name: inert(shortened(target === format ? `${format}, scaled` : target, 20)), chosen: true,
    subnormal: plain.subnormal - high, normal: plain.normal - high, max: plain.max - low,
  };
  return [scaled, ...ranges];
}

function drawExponents() {
  const { snapshots } = numerics().histograms[tensorChoice.selectedIndex];
  const snapshot = snapshots.find(({ step }) => step >= chosenStep) ?? snapshots.at(-1);
  const { lowest, shares } = snapshot;
  const ranges = rangesFor(snapshot);
  const chosen = ranges.find((range) => range.chosen);
  const exponents = shares.map((_, i) => lowest + i);
  const isLost = (e) => chosen && (e + 2 <= chosen.subnormal || e > chosen.max);
  const [from, to] = [Math.min(lowest, -26) - 2, Math.max(lowest + shares.length, 17) + 2];
  const stride = to - from > 100 ? 32 : 8;
  const ticks = Array.from({ length: 64 }, (_, i) => (i - 32) * stride);
  const band = (start, stop, opacity) => ({
    type: "bar", orientation: "h", yaxis: "y2", y: ranges.map((_, i) => i), width: 0.6,
    base: ranges.map((range) => range[start]), x: ranges.map((range) => range[stop] - range[start]),
    marker: { opacity, color: ranges.map((range) => (range.chosen ? seriesColour(2) : theme("soft"))) },
    hoverinfo: "skip",
  });
  const histogram = {
    type: "bar", x: exponents, y: shares, offset: 0.05, width: 0.9,
    marker: { color: exponents.map((e) => (isLost(e) ? theme("error") : seriesColour(0))) },
    hovertemplate: "%{y}% from 2<sup>%{x}</sup> up<extra></extra>",
  };
  const shade = chosen && {
    type: "rect", x0: chosen.subnormal, x1: chosen.max, yref: "paper", y0: 0, y1: 1,
    fillcolor: seriesColour(2), opacity: 0.08, line: { width: 0 }, layer: "below",
  };
  find("#exponents .last").textContent = `step ${whole(snapshot.step)}`;
  exponentBox.style.height = "380px";
  plot(exponentBox, [histogram, band("subnormal", "normal", 0.3), band("normal", "max", 0.75)], {
    barmode: "overlay",
    shapes: shade ? [shade] : [],
    xaxis: axis({
      range: [from, to], anchor: "y2", showgrid: true, tickfont: { size: 12 }, ticklabelstandoff: 5,
      tickvals: ticks, ticktext: ticks.map((tick) => `2<sup>${tick}</sup>`),
    }),
    yaxis: axis({ domain: [0.48, 1], ticksuffix: "%", nticks: 5 }),
    yaxis2: axis({
      domain: [0, 0.44], autorange: "reversed", showgrid: false, ticklabelstandoff: 4,
      tickvals: ranges.map((_, i) => i), ticktext: ranges.map(({ name }) => name), tickfont: { size: 10 },
    }),
  });
}

function chooseTensor(row, step) {
  const { maps, histograms } = numerics();
  const metric = maps[mapChoice.selectedIndex].metrics[row];
  const index = histograms.findIndex((histogram) => histogram.metric === metric);
  if (index < 0) return;
  [tensorChoice.selectedIndex, chosenStep] = [index, step];
  repaint([exponentBox]);
}

function chooseMap() {
  const map = numerics().maps[mapChoice.selectedIndex];
  if (map) chooseTensor(indexOfHighest(map.cells.map(peakOf)), Infinity);
  repaint([heatBox, exponentBox]);
}

function chooseRun() {
  const { maps, histograms } = numerics();
  offer(mapChoice, maps.map((map) => [map.measure, map.tensor, map.target].filter(Boolean).join(" · ")));
  offer(tensorChoice, histograms.map(({ metric }) => metric));
  find("#heat").hidden = !maps.length;
  find("#exponents").hidden = !histograms.length;
  find("#numerics .heading .hint").hidden = !maps.length || !histograms.length;
  mapChoice.selectedIndex = indexOfHighest(maps.map(({ cells }) => peakOf(cells.flat())));
  chooseMap();
}

if (watched.length) {
  reveal("numerics");
  offer(runChoice, watched.map(({ name }) => name));
  runChoice.hidden = !several;
  whenNear(heatBox, drawHeat);
  whenNear(exponentBox, drawExponents);
  runChoice.onchange = chooseRun;
  mapChoice.onchange = chooseMap;
  tensorChoice.onchange = () => repaint([exponentBox]);
  chooseRun();
}
