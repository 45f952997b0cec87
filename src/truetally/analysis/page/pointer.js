// Charts over steps. A drag across one zooms them all, and the pointer reads off exact figures.

const [tip, selection] = [find("#tip"), find("#selection")];
const stepBoxes = [];
const LEAST_DRAG = 8;

// The index of the first of some sorted steps that is not below `step`.
function bisect(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearest(steps, step) {
  const after = Math.min(bisect(steps, step), steps.length - 1);
  return after && step - steps[after - 1] < steps[after] - step ? after - 1 : after;
}

function stepAxis(pixels, range, options) {
  const count = Math.min(10, pixels / 80);
  return axis({ range, showgrid: false, ...ticks(...range, { count, least: 1 }), ...options });
}

const tipRow = (label, figure, note) =>
  element("p", {}, element("span", {}, ...label), element("b", {}, figure), element("small", {}, note));

function showTip(rows, { clientX, clientY, pointerType }) {
  tip.replaceChildren(...rows);
  tip.hidden = !rows.length;
  const [width, height] = [tip.offsetWidth, tip.offsetHeight];
  const left = clientX + width + 24 < document.documentElement.clientWidth ? clientX + 16 : clientX - width - 16;
  const above = pointerType === "touch" || clientY + height + 24 > innerHeight;
  tip.style.left = `${Math.max(8, left)}px`;
  tip.style.top = `${Math.max(8, above ? clientY - height - 24 : clientY + 16)}px`;
}

function hideTip() {
  tip.hidden = selection.hidden = true;
}

// `draw` leaves functions on the box: `stops`, which gives the steps that have figures, and
// `describe` and perhaps `choose`, of a step and a height. A map leaves its number of `rows` too.
function stepChart(box, draw) {
  let start = null;
  const pointAt = ({ clientX, clientY }) => {
    const { left, top, width, height } = plotArea(box);
    const [across, down] = [(clientX - left) / width, (clientY - top) / height];
    const along = ({ range: [from, to] }, share) => from + (to - from) * Math.max(0, Math.min(1, share));
    return [along(box.layout.xaxis, across), along(box.layout.yaxis, 1 - down)];
  };
  const isDrag = (event) => start && Math.abs(event.clientX - start.clientX) >= LEAST_DRAG;
  const follow = (event, point) => {
    if (!plotArea(box)) return;
    const { left, right, top, height } = plotArea(box);
    const ends = [isDrag(event) ? start : event, event].map(({ clientX }) => Math.max(left, Math.min(right, clientX)));
    const place = { left: Math.min(...ends), width: Math.abs(ends[1] - ends[0]), top, height };
    for (const side in place) selection.style[side] = `${place[side]}px`;
    selection.hidden = false;
    showTip(box.describe(...(point ?? pointAt(event))), event);
  };
  box.addEventListener("mousedown", (event) => event.stopPropagation(), { capture: true }); // from Plotly
  box.onpointerdown = (event) => {
    start = !event.button && event.isPrimary && plotArea(box) ? event : null;
    if (start) box.setPointerCapture(event.pointerId);
  };
  box.onpointermove = follow;
  box.onpointerup = (event) => {
    const [pressed, dragged] = [start, isDrag(event)];
    start = null;
    if (dragged) {
      const [from, to] = extent([pointAt(pressed)[0], pointAt(event)[0]]);
      hideTip();
      if (from < to) changeView({ steps: [Math.floor(from), Math.ceil(to)] });
    } else if (pressed) {
      follow(event);
      box.choose?.(...pointAt(event));
    }
  };
  box.onpointercancel = () => {
    start = null;
    hideTip();
  };
  box.onpointerleave = ({ pointerType }) => pointerType === "touch" || hideTip();
  box.ondblclick = () => changeView({ steps: null });
  keysForSteps(box, follow);
  box.classList.add("steps");
  stepBoxes.push(box);
  whenNear(box, draw);
}

addEventListener("scroll", () => (find(".plot:focus-visible")?.showCursor ?? hideTip)());
addEventListener("pointerdown", hideTip, { capture: true });
