// Legends, whose entries are switches: a run's hides it in every chart, and a key's in the first.

const runEntry = (run) => `run:${run}`;
const keyEntry = (key) => `key:${key}`;
const isSetAside = (run) => view.only !== "" && !view.only.split(",").includes(`${run}`);

// Beside other runs, a run's earlier attempts begin hidden.
function beginsHidden(entry) {
  const run = entry.match(/^run:(\d+)$/)?.[1];
  return Boolean(run && (isSetAside(run) || (several && data.runs[run].earlier)));
}

const isShown = (entry) => view.toggled.includes(entry) === beginsHidden(entry);

function toggledTo(entry, shown) {
  const others = view.toggled.filter((other) => other !== entry);
  return shown === beginsHidden(entry) ? [...others, entry] : others;
}

// The run that a section is about: the chosen one, or else the first that is shown and has the `part`.
function runWith(part, chosen) {
  const runs = data.runs.filter((run) => run[part]);
  const isFirst = (run) => !isSetAside(data.runs.indexOf(run));
  return runs.find((run) => run === data.runs[chosen]) ?? runs.find(isFirst) ?? runs[0];
}

function legendSwitch(entry, stroke, label) {
  const button = element("button", { type: "button", title: "Hide or show" }, swatch(stroke), ...breakable(label));
  button.onclick = () => changeView({ toggled: toggledTo(entry, !isShown(entry)) });
  onView(["toggled", "only"], () => button.setAttribute("aria-pressed", isShown(entry)));
  return button;
}

function legendOf(lines) {
  const entries = [...new Map(lines.map((series) => [series.key, series])).values()].map((series) => {
    const stroke = overlaid ? { ...strokeOf(0, series.heldOut), colour: "soft" } : series.stroke;
    const unit = series.unit && !several ? ` (${series.unit})` : "";
    return legendSwitch(keyEntry(series.key), stroke, series.key + unit);
  });
  if (data.runs.some((run) => run.restarts.length || run.givenUp.length)) {
    entries.push(element("span", {}, swatch({ colour: "soft", dashes: [6, 3] }), "restart"));
  }
  if (lines.some(({ y, passedOver }) => passedOver?.length || y.some((figure) => typeof figure === "string"))) {
    entries.push(element("span", {}, element("span", { style: overlaid ? "" : "color: var(--error)" }, "× "), "NaN or inf"));
  }
  return element("span", { className: "legend" }, ...entries);
}

find("#runs").hidden = !overlaid;
find("#runs").append(...data.runs.map(({ name }, run) => legendSwitch(runEntry(run), strokeOf(run), name)));
