// All that the reader has chosen. Every view and control is drawn from it, so they cannot disagree.
const ALL = -1;
const isOneImage = data.pictures.some((picture) => picture.added.length + picture.cells.length === n);
const FORMS = { ...(data.pictures.length && { image: "the image" }), map: "the map", zoomed: "the map, zoomed", text: "the text" };
if (isOneImage) delete FORMS.text;
const START = {
  view: "overview",
  colouring: "sink_score",
  // A place in `data.layers`, which need not be the layer's number.
  layer: 0,
  head: ALL,
  query: isOneImage ? 0 : n - 1,
  key: 0,
  quantity: "attention",
  form: Object.keys(FORMS)[0],
  // In powers of two.
  temperature: 0,
  // Whether the causal mask is the opposite of the layer's own.
  flipped: false,
  theme: "",
};
const state = { ...START };
// A notebook's frame shares its history with the notebook, so it leaves that alone.
const ownsHistory = window === top;

const currentLayer = () => layerAt(state.layer);
const chosenHeads = () => (state.head === ALL ? range(currentLayer().heads) : [state.head]);
const whatIf = () => ({ temperature: 2 ** state.temperature, causal: currentLayer().causal !== state.flipped });
const shownRow = (query) => currentLayer().row(query, chosenHeads(), state.quantity, whatIf());
const isMaskFixed = (layer) => layer.causal && !layer.knowsLaterScores;
const shownEffects = () =>
  effectEdges.filter((edge) => edge.layer === currentLayer().number && chosenHeads().includes(edge.head));

/** Brings every choice within what this input and this layer have. */
function settle() {
  const whole = (value, low, high) => clamp(Math.round(value), low, high);
  const oneOf = (name, choices) => choices.includes(state[name]) || (state[name] = choices[0]);
  state.layer = whole(state.layer, 0, data.layers.length - 1);
  const layer = currentLayer();
  state.head = whole(state.head, ALL, layer.heads - 1);
  for (const end of ["query", "key"]) state[end] = whole(state[end], 0, n - 1);
  state.temperature = clamp(state.temperature, -3, 3);
  state.flipped &&= !isMaskFixed(layer);
  oneOf("view", ["overview", "head"]);
  oneOf("colouring", Object.keys(COLOURINGS));
  oneOf("quantity", layer.grams ? ["attention", "contribution"] : ["attention"]);
  oneOf("form", Object.keys(FORMS));
  oneOf("theme", ["", "light", "dark"]);
}

let addressTimer;

function writeAddress(method) {
  clearTimeout(addressTimer);
  const changed = Object.entries(state).filter(([name, value]) => value !== START[name]);
  if (ownsHistory) history[method](null, "", `#${new URLSearchParams(changed)}`);
}

function choose(change) {
  const opensAnotherView = (change.view ?? state.view) !== state.view;
  if (opensAnotherView) writeAddress("replaceState");
  Object.assign(state, change);
  settle();
  clearTimeout(addressTimer);
  // Browsers limit how often the address may change, and a held key would pass that.
  if (opensAnotherView) writeAddress("pushState");
  else addressTimer = setTimeout(writeAddress, 150, "replaceState");
  draw();
  if (opensAnotherView) focusStage();
}

function readAddress() {
  clearTimeout(addressTimer);
  const given = new URLSearchParams(ownsHistory ? location.hash.slice(1) : "");
  for (const [name, start] of Object.entries(START)) {
    const text = given.get(name), value = { number: Number(text), boolean: text === "true", string: text }[typeof start];
    state[name] = text === null || Number.isNaN(value) ? start : value;
  }
  settle();
  draw();
}
