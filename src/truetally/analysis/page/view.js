// What the reader has chosen to see. It lives in the address, so Back, a reload and a link keep it.

const view = {};
const followers = [];

// `key` is that of the enlarged chart, and `only` lists the runs that are shown alone.
// The next three are chosen under Layers, and the last four under Numerics.
const TEXTS = ["filter", "key", "only", "run", "measure", "layer", "watched", "heat", "tensor", "at"];

function viewAt(hash) {
  const address = new URLSearchParams(hash.slice(1));
  const [from, to] = ["from", "to"].map((name) => parseInt(address.get(name)));
  return {
    steps: from < to && to - from < Infinity ? [from, to] : null,
    log: address.has("log"),
    toggled: address.getAll("toggle"), // the legend's entries that were switched
    ...Object.fromEntries(TEXTS.map((name) => [name, address.get(name) ?? ""])),
  };
}

function addressOf({ steps, log, toggled, ...texts }) {
  const fields = Object.entries({ from: steps?.[0], to: steps?.[1], log: log && 1, ...texts });
  const given = fields.filter(([, value]) => value || value === 0);
  return `#${new URLSearchParams([...given, ...toggled.map((entry) => ["toggle", entry])])}`;
}

function followAddress() {
  Object.assign(view, viewAt(location.hash));
  for (const follow of followers) follow();
}

// Calls `follow` now, and again when any of these fields of the view has changed.
function onView(fields, follow) {
  let followed;
  followers.push(() => followed === (followed = JSON.stringify(fields.map((name) => view[name]))) || follow());
  followers.at(-1)();
}

// Only a move to other steps, another chart or other runs is worth a press of Back.
function changeView(changes) {
  const address = addressOf({ ...view, ...changes });
  const moves = ["steps", "key", "only"].some((name) => name in changes) && address !== addressOf(view);
  history[moves ? "pushState" : "replaceState"](null, "", address);
  followAddress();
}

followAddress();
addEventListener("popstate", followAddress);
onView(["log", "steps"], () => {
  find("#log").setAttribute("aria-pressed", view.log);
  find("#reset").disabled = !view.steps;
  find("#reset").textContent = view.steps ? `Reset zoom (${view.steps.map(whole).join(" to ")})` : "";
});
find("#reset").onclick = () => changeView({ steps: null });
find("#log").onclick = () => changeView({ log: !view.log });
for (const link of document.querySelectorAll("nav a, a.why")) {
  link.onclick = (event) => {
    event.preventDefault(); // which would put the section in the address, in place of the view
    goTo(find(link.hash));
  };
}
