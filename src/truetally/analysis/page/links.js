// What leads from one part of the page to another: the findings' links, and the ranking's rows.

// A link without a key or a layer is to the losses.
const placeOf = ({ key, layer }) =>
  (layer && measured.length && find("#layer")) || keyCards.get(key) || find("#loss") || find("#curves");

for (const link of document.querySelectorAll("a[data-run]")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const { steps, key, run, layer } = viewAt(link.hash);
    const toggled = toggledTo(runEntry(link.dataset.run), true).filter((entry) => key || entry.startsWith("run:"));
    changeView({ steps, key, run, layer, filter: "", toggled });
    goTo(placeOf(view));
  };
}

if (several) reveal("ranking");

const showAlone = (only) =>
  changeView({ only, run: "", watched: "", toggled: view.toggled.filter((entry) => !entry.startsWith("run:")) });

for (const button of document.querySelectorAll("button[data-only]")) {
  button.onclick = () => showAlone(view.only === button.dataset.only ? "" : button.dataset.only);
  onView(["only"], () => button.setAttribute("aria-pressed", view.only === button.dataset.only));
}
find("#all").onclick = () => showAlone("");
onView(["only"], () => {
  find("#all").hidden = !view.only;
  for (const part of document.querySelectorAll("[data-of]")) part.hidden = isSetAside(part.dataset.of);
});

// An address opens at what it chose, once the bars at the top have their sizes.
addEventListener("load", () => requestAnimationFrame(() => requestAnimationFrame(() => {
  const place = view.key || view.layer ? placeOf(view) : view.tensor && find("#exponents");
  if (place) goTo(place);
})));
