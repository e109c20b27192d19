// Draws the page from `state`, and turns the controls and the keyboard into choices.
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (state.theme ? state.theme === "dark" : systemIsDark.matches);
const STAGES = { map: ["grid", drawMap], zoomed: ["grid", drawMap], text: ["text", drawText], image: ["pictures", drawPictures] };
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const listHeads = remembering((number, heads) => {
  byId("head").replaceChildren(new Option("all", ALL), ...range(heads).map((head) => new Option(headName(number, head), head)));
});

function drawControls() {
  const layer = currentLayer(), { temperature, causal } = whatIf();
  listHeads(layer.number, layer.heads);
  for (const name of ["colouring", "head", "quantity", "form", "temperature"]) byId(name).value = state[name];
  byId("layer").selectedIndex = state.layer;
  byId("quantity").options[1].disabled = !layer.grams;
  byId("temperature-value").textContent = temperature.toFixed(2);
  Object.assign(byId("causal"), { checked: causal, disabled: isMaskFixed(layer) });
  byId("causal").parentNode.title = isMaskFixed(layer) ? "This layer's scores for later keys were not captured." : "";
  byId("to-head").textContent = state.head === ALL ? `Layer ${layer.number}` : `Head ${headName(layer.number, state.head)}`;
  for (const view of ["overview", "head"]) byId(`to-${view}`).ariaCurrent = view === state.view;
  byId("theme").textContent = isDark() ? "Light theme" : "Dark theme";
}

function drawStatus() {
  const { temperature, causal } = whatIf(), edits = data.edits.join("; ");
  const changes = [temperature !== 1 && `temperature ${temperature.toFixed(2)}`, state.flipped && `causal mask ${causal ? "on" : "off"}`].filter(Boolean);
  const isWhatIf = state.view === "head" && changes.length > 0;
  byId("state").classList.toggle("changed", isWhatIf || edits !== "");
  byId("state").textContent = [
    edits && `Captured under ${data.edits.length > 1 ? "these edits" : "an edit"}: ${edits}.`,
    isWhatIf
      ? `What-if: ${changes.join(", ")}. The model did not compute this, and the values and earlier layers are unchanged.`
      : `This is what the ${edits && "edited "}model computed.`,
  ].join(" ").trim();
}

function draw() {
  document.body.dataset.view = state.view;
  document.documentElement.dataset.theme = state.theme;
  byId("readout").hidden = true;
  drawControls();
  drawStatus();
  if (state.view === "overview") return drawOverview();
  const [shown, drawStage] = STAGES[state.form];
  for (const [stage] of Object.values(STAGES)) byId(stage).hidden = stage !== shown;
  drawStage();
  drawEdge();
}

function focusStage() {
  (state.view === "overview" ? currentCell() : byId("detail")).focus({ preventScroll: true });
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") return choose({ view: "overview" });
  if (event.key === "Enter" && event.target === document.body) return choose({ view: "head" });
  // A menu or a slider keeps its own arrow keys.
  if (!(event.key in ARROWS) || event.target.matches("select, input[type=range]")) return;
  event.preventDefault();
  const [down, right] = ARROWS[event.key], stride = event.shiftKey ? 10 : 1, end = event.shiftKey ? "query" : "key";
  if (state.view === "overview") moveInOverview(down, right);
  else if (state.form === "image") choose({ [end]: stepOnPicture(state[end], down, right) });
  else choose({ query: state.query + stride * down, key: state.key + stride * right });
}

function start() {
  byId("layer").append(...data.layers.map(({ number }) => new Option(number)));
  byId("colouring").append(...Object.entries(COLOURINGS).map(([name, { label }]) => new Option(label, name)));
  byId("form").append(...Object.entries(FORMS).map(([name, label]) => new Option(label, name)));
  const readers = {
    colouring: ({ value }) => ({ colouring: value }),
    layer: ({ selectedIndex }) => ({ layer: selectedIndex }),
    head: ({ value }) => ({ head: +value }),
    quantity: ({ value }) => ({ quantity: value }),
    form: ({ value }) => ({ form: value }),
    temperature: ({ value }) => ({ temperature: +value }),
    causal: ({ checked }) => ({ flipped: checked !== currentLayer().causal }),
  };
  for (const [id, read] of Object.entries(readers)) byId(id).addEventListener("input", () => choose(read(byId(id))));
  byId("reset").addEventListener("click", () => choose({ temperature: 0, flipped: false }));
  byId("theme").addEventListener("click", () => choose({ theme: isDark() ? "light" : "dark" }));
  for (const view of ["overview", "head"]) byId(`to-${view}`).addEventListener("click", () => choose({ view }));
  addEventListener("keydown", onKey);
  addEventListener("popstate", readAddress);
  addEventListener("beforeunload", () => writeAddress("replaceState"));
  // A browser may put old values back into the controls as it shows a page again.
  addEventListener("pageshow", draw);
  systemIsDark.addEventListener("change", drawControls);
  readAddress();
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(document.querySelector("main"));
}

start();
