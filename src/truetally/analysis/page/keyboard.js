// The keyboard does what the pointer does: the arrows go from figure to figure, and Enter chooses.

const within = (index, length) => Math.max(0, Math.min(length - 1, index));

// Where a key leads from one of so many places, if it is a key that moves along a chart.
function movedTo({ key }, index, length) {
  const leap = Math.ceil(length / 20);
  const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -leap, PageDown: leap, Home: -length, End: length };
  return key in moves ? within(index + moves[key], length) : undefined;
}

function onKeys(box, keys, act) {
  const label = `Chart of ${find("figcaption > *", box.closest("figure")).textContent}. ${keys}`;
  Object.assign(box, { tabIndex: 0, role: "application", ariaLabel: label });
  box.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    paint([box]);
    if (plotArea(box) && act(event)) event.preventDefault();
  };
}

// `pointTo` is what the pointer calls, with its place on the screen and the step and height there.
function keysForSteps(box, pointTo) {
  let [step, row] = [null, 0];
  const share = (value, { range: [from, to] }) => (value - from) / (to - from);
  box.showCursor = () => {
    if (step === null) return hideTip();
    const { left, bottom, width, height } = plotArea(box);
    const [across, up] = [share(step, box.layout.xaxis), box.rows ? share(row, box.layout.yaxis) : 0.5];
    pointTo({ clientX: left + width * across, clientY: bottom - height * up }, [step, box.rows ? row : NaN]);
  };
  box.onblur = () => {
    step = null;
    hideTip();
  };
  onKeys(box, "The arrow keys read its figures, and plus and minus zoom.", (event) => {
    const [from, to] = box.layout.xaxis.range;
    const stops = box.stops().filter((stop) => from <= stop && stop <= to);
    // A zoomed view begins at its middle, where a finding's step is.
    const index = nearest(stops, step ?? (view.steps ? (from + to) / 2 : from));
    const moved = movedTo(event, index, stops.length);
    const [down, zoom] = [box.rows && { ArrowUp: -1, ArrowDown: 1 }[event.key], { "+": 4, "=": 4, "-": 1 }[event.key]];
    const chooses = event.key === "Enter" && box.choose;
    if (moved === undefined && !down && !zoom && !chooses) return false;
    const begins = step === null && event.key.startsWith("Arrow");
    step = stops[begins ? index : (moved ?? index)] ?? null;
    if (box.rows) row = within(row + (down && !begins ? down : 0), box.rows);
    if (zoom) {
      const [middle, reach] = [step ?? (from + to) / 2, (to - from) / zoom];
      const isAll = middle - reach <= shownSteps[0] && shownSteps[1] <= middle + reach && zoom === 1;
      changeView({ steps: isAll ? null : [Math.floor(middle - reach), Math.ceil(middle + reach)] });
    }
    if (chooses && step !== null) box.choose(step, row);
    box.showCursor();
    return true;
  });
}

// Bars have Plotly's own labels.
function keysForBars(box) {
  let index = -1;
  box.onblur = () => plotArea(box) && Plotly.Fx.unhover(box);
  onKeys(box, "The arrow keys read its figures.", (event) => {
    const traces = box.data.filter(({ hoverinfo }) => hoverinfo !== "skip");
    const moved = movedTo(event, index, traces[0].x.length);
    if (moved === undefined) return false;
    index = moved;
    Plotly.Fx.hover(box, traces.flatMap(({ x }, curveNumber) => (index < x.length ? { curveNumber, pointNumber: index } : [])));
    return true;
  });
}
