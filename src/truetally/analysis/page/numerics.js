// The heat map of underflow or overflow, and one tensor's exponents against the formats' ranges.

const watched = data.runs.filter((run) => run.numerics);
const [runChoice, mapChoice, tensorChoice] = ["#numerics-run", "#heat select", "#exponents select"]
  .map((selector) => find(selector));
const [heatBox, exponentBox] = [find("#heat .plot"), find("#exponents .plot")];
const numerics = () => runWith("numerics", view.watched).numerics;

// Until the reader chooses, the worst map is shown, and its worst cell's tensor at that step.
function chosenMap() {
  const { maps } = numerics();
  const peaks = maps.map(({ cells }) => extent(cells.flat())[1]);
  return maps[parseInt(view.heat)] ?? maps[peaks.indexOf(Math.max(...peaks))];
}

function chosenTensor() {
  const [map, { histograms }] = [chosenMap(), numerics()];
  const [row, column] = map ? highestCell(map) : [];
  const named = (name) => histograms.find(({ metric }) => metric === name);
  const step = view.at ? Number(view.at) : (map?.steps[column] ?? Infinity);
  return { ...(named(view.tensor) ?? named(map?.metrics[row]) ?? histograms[0]), step };
}

function drawHeat() {
  const map = chosenMap();
  if (!map) return;
  const colorscale = [0, 0.2, 0.6, 1].map((place, index) => [place, theme(`heat-${index}`)]);
  const range = [0, Math.max(1, extent(map.cells.flat())[1])];
  drawMap(heatBox, map, { colorscale, range, suffix: "%", choose: chooseTensor });
}

// Multiplying by a scale before the cast moves the format's range the other way. Where the scale
// varies, as it does from block to block, the target has a range at its lowest and its highest.
function targetRanges({ format, target, scales }) {
  const plain = data.formats.find(({ name }) => name === format);
  const shifts = [...new Set(scales.length ? scales : [0])];
  const [name] = shortened([target], 20);
  const labels = shifts.length > 1 ? [", lowest scale", ", highest scale"] : [shifts[0] ? ", scaled" : ""];
  return (plain ? shifts : []).map((shift, i) => ({
    name: inert(name) + labels[i], chosen: true,
    subnormal: plain.subnormal - shift, normal: plain.normal - shift, max: plain.max - shift,
  }));
}

function explanation({ target, lost: [underflow, overflow] }, targets) {
  const clipped = overflow ? `, and ${figureText(overflow)}% overflow` : "";
  return [
    target && `In ${target}, ${figureText(underflow)}% of the non-zero values round to zero${clipped}.`,
    targets.length && "Red is out of range.",
    targets.length > 1 &&
      "Amber is lost at the lowest scale but not at the highest: a large value lowers the scale " +
        "for all that share it, as in one block, and the small ones among them round to zero.",
    "Subnormal ranges are paler.",
  ].filter(Boolean).join(" ");
}

function drawExponents() {
  const { snapshots, step: chosenStep } = chosenTensor();
  const snapshot = snapshots[nearest(snapshots.map(({ step }) => step), chosenStep)];
  const { lowest, shares } = snapshot;
  const targets = targetRanges(snapshot);
  const ranges = [...targets, ...data.formats.filter(({ name }) => name !== targets[0]?.name)];
  const [chosen, finest] = [targets[0], targets.at(-1)];
  const exponents = shares.map((_, i) => lowest + i);
  // Up to half of the smallest subnormal, a value rounds to zero.
  const colourOf = (e) => {
    if (chosen && (e + 2 <= finest.subnormal || e > chosen.max)) return theme("error");
    return targets.length > 1 && e + 1 < chosen.subnormal ? theme("amber") : seriesColour(0);
  };
  const [from, to] = [Math.min(lowest, -26) - 2, Math.max(lowest + shares.length, 17) + 2];
  const powers = multiples(from, to, 8 * Math.ceil(((to - from) * 7) / exponentBox.clientWidth));
  const band = (start, stop, opacity) => ({
    type: "bar", orientation: "h", yaxis: "y2", y: ranges.map((_, i) => i), width: 0.6,
    base: ranges.map((range) => range[start]), x: ranges.map((range) => range[stop] - range[start]),
    marker: { opacity, color: ranges.map((range) => (range.chosen ? seriesColour(2) : theme("soft"))) },
    hoverinfo: "skip",
  });
  const histogram = {
    type: "bar", x: exponents, y: shares, offset: 0.05, width: 0.9,
    marker: { color: exponents.map(colourOf) },
    customdata: shares.map(figureText),
    hovertemplate: "%{customdata}% from 2<sup>%{x}</sup> up<extra></extra>",
  };
  const shade = chosen && {
    type: "rect", x0: chosen.subnormal, x1: chosen.max, yref: "paper", y0: 0, y1: 1,
    fillcolor: seriesColour(2), opacity: 0.08, line: { width: 0 }, layer: "below",
  };
  find("#exponents .last").textContent = `step ${whole(snapshot.step)}`;
  find("#exponents .hint").textContent = explanation(snapshot, targets);
  plot(exponentBox, [histogram, band("subnormal", "normal", 0.3), band("normal", "max", 0.75)], {
    barmode: "overlay",
    shapes: shade ? [shade] : [],
    xaxis: axis({
      range: [from, to], anchor: "y2", showgrid: true, tickfont: { size: 12 }, ticklabelstandoff: 5,
      tickvals: powers, ticktext: powers.map((power) => `2<sup>${power}</sup>`),
    }),
    yaxis: axis({ domain: [0.48, 1], ...ticks(0, Math.max(...shares), { count: 4, suffix: "%" }) }),
    yaxis2: axis({
      domain: [0, 0.44], autorange: "reversed", showgrid: false, ticklabelstandoff: 4,
      tickvals: ranges.map((_, i) => i), ticktext: ranges.map(({ name }) => name), tickfont: { size: 10 },
    }),
  });
}

function chooseTensor(row, column) {
  const { metrics, steps } = chosenMap();
  changeView({ tensor: metrics[row], at: steps[column] });
}

function followNumerics() {
  const { maps, histograms } = numerics();
  runChoice.selectedIndex = watched.indexOf(runWith("numerics", view.watched));
  offer(mapChoice, maps.map((map) => [map.measure, map.tensor, map.target].filter(Boolean).join(" · ")));
  offer(tensorChoice, histograms.map(({ metric }) => metric));
  mapChoice.selectedIndex = maps.indexOf(chosenMap());
  tensorChoice.value = chosenTensor().metric;
  find("#heat").hidden = !maps.length;
  find("#exponents").hidden = !histograms.length;
  find("#numerics .heading .hint").hidden = !maps.length || !histograms.length;
  repaint([heatBox, exponentBox]);
}

if (watched.length) {
  reveal("numerics");
  offer(runChoice, watched.map(({ name }) => name));
  runChoice.hidden = !several;
  stepChart(heatBox, drawHeat);
  whenNear(exponentBox, drawExponents);
  keysForBars(exponentBox);
  const unchosen = { tensor: "", at: "" };
  runChoice.onchange = () =>
    changeView({ watched: data.runs.indexOf(watched[runChoice.selectedIndex]), heat: "", ...unchosen });
  mapChoice.onchange = () => changeView({ heat: mapChoice.selectedIndex, ...unchosen });
  tensorChoice.onchange = () => changeView({ tensor: tensorChoice.value });
  onView(["watched", "heat", "tensor", "at", "only"], followNumerics);
}
