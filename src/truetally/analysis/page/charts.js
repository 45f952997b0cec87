// The section of curves: a card for each key, in groups, with the filter.

const allSeries = data.charts.flatMap(({ series }) => series);
const inShownRun = ({ run }) => isShown(runEntry(run));
const keyCards = new Map();
const groups = [];
const openBeforeFilter = new Map();
let shownSteps;

function labelled(series, stroke, withKey) {
  const parts = [overlaid && data.runs[series.run].name, (withKey || !overlaid) && series.key];
  return { ...series, stroke, label: parts.filter(Boolean).join(": ") + (series.unit ? ` (${series.unit})` : "") };
}

// The reward's chart and the losses' come first, and each gathers several keys.
function leadingCard(title, entries) {
  const lines = entries.map((entry, index) => {
    const series = allSeries.find(({ run, key }) => run === entry.run && key === entry.key);
    return labelled({ ...series, ...entry }, overlaid ? strokeOf(entry.run, entry.heldOut) : strokeOf(index), true);
  });
  const figure = Object.assign(card(element("b", {}, title), legendOf(lines)), { id: title.toLowerCase() });
  const box = find(".plot", figure);
  figure.classList.add("wide");
  const shown = () => lines.filter((series) => inShownRun(series) && isShown(keyEntry(series.key)));
  stepChart(box, () => drawCurves(box, shown(), shownSteps));
  return figure;
}

function captionOf(series) {
  const { run, last, best, unit } = series[0];
  const figures = best ? `best ${best[0]} at ${whole(best[1])} · last ${last}` : last;
  return [
    !several && run === 0 && `${figures} ${unit}`.trim(),
    series.some(({ stderr }) => stderr) && "±\u00a0stderr",
    series.some(({ thinned }) => thinned) && "thinned",
  ].filter(Boolean).join(" · ");
}

function keyCard({ key, series }) {
  const title = element("button", { type: "button" }, ...breakable(key));
  title.onclick = () => {
    changeView({ key: view.key === key ? "" : key });
    figure.scrollIntoView({ block: "nearest" });
  };
  const figure = card(title, element("span", { className: "last" }, captionOf(series)));
  const [box, lines] = [find(".plot", figure), series.map((one) => labelled(one, strokeOf(one.run)))];
  stepChart(box, () => drawCurves(box, lines.filter(inShownRun), shownSteps));
  keyCards.set(key, figure);
  figure.dataset.key = key;
  return figure;
}

function addCharts() {
  const charts = find("#charts");
  if (data.rewards.length) charts.append(leadingCard("Reward", data.rewards));
  if (data.losses.length) charts.append(leadingCard("Loss", data.losses));
  for (const name of ["Training", "Validation", "Epochs", "More"]) {
    const cards = data.charts.filter(({ group }) => group === name).map(keyCard);
    if (!cards.length) continue;
    const open = ["Training", "Validation"].includes(name) && cards.length <= 48;
    const grid = element("div", { className: "grid" }, ...cards);
    const group = element("details", { open, ontoggle: () => paint() }, element("summary"), grid);
    groups.push({ name, group, cards });
    charts.append(group);
  }
  const notes = [
    allSeries.some(({ thinned }) => thinned) && "A thinned curve has the lowest and highest value of each stretch.",
    data.leftOut && `${whole(data.leftOut)} more keys have no chart; “truetally export” has them all.`,
    !data.charts.length && "There is nothing to draw yet.",
  ];
  charts.append(element("p", { className: "hint" }, notes.filter(Boolean).join(" ")));
}

function applyFilter() {
  const wanted = view.filter.trim().toLowerCase();
  if (find("#filter").value !== view.filter) find("#filter").value = view.filter;
  for (const [key, figure] of keyCards) figure.hidden = !key.toLowerCase().includes(wanted);
  for (const { name, group, cards } of groups) {
    const count = cards.filter((figure) => !figure.hidden).length;
    find("summary", group).textContent = `${name} (${wanted ? `${count} of ` : ""}${cards.length})`;
    group.hidden = !count;
    if (wanted && !openBeforeFilter.has(group)) {
      openBeforeFilter.set(group, group.open);
      group.open = true;
    } else if (!wanted && openBeforeFilter.has(group)) {
      group.open = openBeforeFilter.get(group);
      openBeforeFilter.delete(group);
    }
  }
  const elsewhere = data.runs.some((run) => run.layers) ? " The layers’ norms are under Layers." : "";
  const isVain = wanted && groups.every(({ group }) => group.hidden);
  find("#matches").textContent = isVain ? `No chart’s key has “${view.filter.trim()}” in it.${elsewhere}` : "";
  for (const figure of document.querySelectorAll("#charts > figure")) figure.hidden = Boolean(wanted);
}

addCharts();
onView(["filter"], () => {
  applyFilter();
  paint();
});
onView(["steps", "log", "key", "toggled", "only"], () => {
  const ofLayers = data.runs.flatMap(({ layers }, run) => (layers && inShownRun({ run }) ? layers.series : []));
  const steps = extent([...allSeries.filter(inShownRun), ...ofLayers].flatMap(({ x }) => [x[0], x.at(-1)]));
  shownSteps = steps[0] <= steps[1] ? steps : [0, 1];
  for (const [key, figure] of keyCards) figure.classList.toggle("wide", key === view.key);
  repaint(stepBoxes);
});
find("#filter").oninput = ({ target }) => changeView({ filter: target.value });
