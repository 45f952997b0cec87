// The map of norms and update ratios by layer, and one layer's curves beside it.

const measured = data.runs.filter((run) => run.layers);
const [layersRun, measureChoice, layerChoice] = ["#layers-run", "#norms select", "#layer select"]
  .map((selector) => find(selector));
const normBox = find("#norms .plot");
const layerBoxes = [];
const norms = () => runWith("layers", view.run).layers;
const normMap = () => norms().maps.find(({ measure }) => measure === view.measure) ?? norms().maps[0];

// Until the reader chooses, it is the layer with the highest figure.
function chosenLayer() {
  const { names, maps: [first] } = norms();
  return names.includes(view.layer) ? view.layer : (first?.layers[highestCell(first)[0]] ?? names[0]);
}

function drawNorms() {
  const [map, { leftOut }] = [normMap(), norms()];
  if (!map) return;
  const cells = map.cells.flat();
  find("#norms .hint").textContent = [
    "Colours are on a log scale.",
    cells.includes(0) && "Grey is zero.",
    cells.includes(null) && "A blank has no figure.",
    cells.some((cell) => typeof cell === "string") && "Red is NaN or inf.",
    leftOut && `${whole(leftOut)} layers between these have no row.`,
  ].filter(Boolean).join(" ");
  const range = roomFor(extent(cells.filter((cell) => cell > 0)), true);
  drawMap(normBox, map, { colorscale: "Viridis", range, log: true, choose: (row) => changeView({ layer: map.layers[row] }) });
}

// The chosen layer's curve, in every run that has it.
function drawLayer(box, measure) {
  const chosen = chosenLayer();
  const lines = data.runs.flatMap(({ name, layers }, run) => {
    const series = layers?.series.find(({ layer, key }) => layer === chosen && key === measure);
    return series && inShownRun({ run }) ? { ...series, run, label: several ? name : measure, stroke: strokeOf(run) } : [];
  });
  drawCurves(box, lines, shownSteps);
}

function followLayers() {
  const [{ names, maps, series }, chosen] = [norms(), chosenLayer()];
  const own = series.filter(({ layer }) => layer === chosen);
  const figures = own.flatMap(({ y }) => y);
  layersRun.selectedIndex = measured.indexOf(runWith("layers", view.run));
  offer(measureChoice, maps.map(({ measure }) => measure));
  offer(layerChoice, names);
  [measureChoice.value, layerChoice.value] = [normMap()?.measure, chosen];
  find("#norms").hidden = !maps.length;
  find("#layer > .hint").textContent = figures.every((figure) => figure === null)
    ? "The log has no norms of this layer."
    : [
        figures.includes(null) && "A gap is where it has no figure, as when no gradient reached it.",
        own.some(({ thinned }) => thinned) && "Thinned to the lowest and highest value of each stretch.",
      ].filter(Boolean).join(" ");
  repaint([normBox, ...layerBoxes]);
}

if (measured.length) {
  reveal("layers");
  offer(layersRun, measured.map(({ name }) => name));
  layersRun.hidden = !several;
  stepChart(normBox, drawNorms);
  for (const measure of new Set(measured.flatMap(({ layers }) => layers.series.map(({ key }) => key)))) {
    const box = find(".plot", find("#layer").appendChild(card(element("b", {}, measure))));
    layerBoxes.push(box);
    stepChart(box, () => drawLayer(box, measure));
  }
  layersRun.onchange = () => changeView({ run: data.runs.indexOf(measured[layersRun.selectedIndex]) });
  measureChoice.onchange = () => changeView({ measure: measureChoice.value });
  layerChoice.onchange = () => changeView({ layer: layerChoice.value });
  onView(["run", "measure", "layer", "only"], followLayers);
}
