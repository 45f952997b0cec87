// A map of one figure by layer and step, as the layers' norms and the numerics both have.

const MOST_ROW_LABELS = 60;

// The row and column of the highest cell, where NaN or inf is highest and the earliest of them first.
function highestCell({ cells }) {
  let [peak, place] = [-Infinity, [0, 0]];
  cells[0].forEach((_, column) => cells.forEach((figures, row) => {
    const height = typeof figures[column] === "string" ? Infinity : (figures[column] ?? -Infinity);
    if (height > peak) [peak, place] = [height, [row, column]];
  }));
  return place;
}

// A cell covers its steps and reaches halfway to its neighbours', however unevenly they lie.
function edgesOf({ firsts, steps }) {
  const inner = firsts.slice(1).map((first, i) => (steps[i] + first) / 2);
  const [before, after] = inner.length ? [inner[0] - steps[0], firsts.at(-1) - inner.at(-1)] : [0.5, 0.5];
  return [firsts[0] - before, ...inner, steps.at(-1) + after];
}

// A cell that stands for several steps holds the highest of their figures.
const stepsText = (step, first) =>
  first < step ? `highest of steps ${whole(first)} to ${whole(step)}` : `step ${whole(step)}`;

function drawMap(box, map, { colorscale, range, log = false, suffix = "", choose }) {
  const rows = map.layers.map((_, row) => row);
  const named = rows.filter((row) => row % Math.ceil(rows.length / MOST_ROW_LABELS) === 0);
  const labels = shortened(map.layers, Math.min(38, Math.floor(box.clientWidth / 14)));
  box.style.height = `${Math.max(Math.min(400, 130 + 28 * rows.length), 44 + 13 * named.length)}px`;
  const edges = edgesOf(map);
  const level = log ? Math.log10 : (figure) => figure;
  const hasColour = (cell) => isNumber(cell) && (!log || cell > 0);
  const layer = (levelOf, options) => ({
    type: "heatmap", x: edges, y: rows, z: map.cells.map((cells) => cells.map(levelOf)),
    ygap: rows.length <= MOST_ROW_LABELS ? 1 : 0, ...options,
  });
  const { tickvals, ticktext } = ticks(...range, { log, suffix });
  const traces = [layer((cell) => (hasColour(cell) ? level(cell) : null), {
    zmin: level(range[0]), zmax: level(range[1]), colorscale,
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 4, ypad: 0, tickvals: tickvals.map(level), ticktext },
  })];
  if (map.cells.some((cells) => cells.some((cell) => cell !== null && !hasColour(cell)))) {
    traces.push(layer((cell) => (cell === null || hasColour(cell) ? null : Number(!isNumber(cell))), {
      zmin: 0, zmax: 1, showscale: false, colorscale: [[0, theme("series-7")], [1, theme("error")]],
    }));
  }
  plot(box, traces, {
    hovermode: false,
    xaxis: stepAxis(box.clientWidth / 1.5, view.steps ?? extent(edges), {
      title: { text: "step", standoff: 4 },
    }),
    yaxis: axis({
      tickvals: named, ticktext: named.map((row) => inert(labels[row])),
      range: [rows.length - 0.5, -0.5], showgrid: false, tickfont: { size: 10 },
    }),
  });
  const cellAt = (step, height) => [nearest(rows, height), bisect(edges.slice(1, -1), step)];
  [box.rows, box.stops] = [rows.length, () => map.steps];
  box.choose = (step, height) => choose(...cellAt(step, height));
  box.describe = (step, height) => {
    const [row, column] = cellAt(step, height);
    const cell = map.cells[row][column];
    const text = cell === null ? "no figure" : figureText(cell) + suffix;
    return [tipRow(breakable(map.layers[row]), text, stepsText(map.steps[column], map.firsts[column]))];
  };
}
