// The input, and small helpers that every view uses. Users' text only ever goes in as a text node.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const n = data.tokens.length;
const range = (count) => [...Array(count).keys()];
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const headName = (layer, head) => `${layer}.${head}`;
// The largest first. An edge's change is its exact effect, or its estimate if it was not verified.
const effectEdges = (data.effects?.edges ?? []).map((edge) => ({ ...edge, change: edge.exact ?? edge.effect }));
const effectClass = (effect) => (effect < 0 ? "lowers" : "raises");

/** Five digits at most, which is what float32 sums leave. */
function format(value) {
  const size = Math.abs(value);
  if (size >= 10) return size < 1e5 ? value.toPrecision(5) : value.toExponential(3);
  return size === 0 || size >= 1e-3 ? value.toFixed(4) : value.toExponential(2);
}

function signed(value) {
  const size = Math.abs(value);
  return (value > 0 ? "+" : "") + (size && (size < 1e-3 || size >= 1e3) ? value.toExponential(1) : value.toPrecision(3));
}

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function shape(name, attributes, ...children) {
  const made = document.createElementNS(byId("graph").namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

const tokenLabel = (token) => element("bdi", {}, data.tokens[token]);

/** A line of a side panel: a name, a bar of `share` of the width, and a number. */
function barRow(name, share, value, properties = {}) {
  const bar = element("span", { className: "bar", style: `width: ${100 * clamp(share || 0, 0, 1)}%` });
  const parts = [element("span", {}, ...name), bar, element("span", { className: "number" }, value)];
  return element(properties.onclick ? "button" : "div", properties, ...parts);
}

const CHANNELS = data.colours.map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
const colourStep = (strength) => Math.round(clamp(strength || 0, 0, 1) * (CHANNELS.length - 1));
const colour = (strength) => data.colours[colourStep(strength)];
const filled = (strength) => `background: ${colour(strength)}; color: ${strength > 0.6 ? "#000" : "#fff"}`;
const tint = (hue, strength) => `color-mix(in srgb, ${hue} ${60 * strength}%, var(--panel))`;
const tinted = (hue, strength) => `background: ${tint(hue, strength)}`;
// Colour follows the square root, so that a sink does not hide every other edge.
const strengthOf = (value, top) => Math.sqrt(Math.min(1, value / top));

/** One pixel for each value, clear where it is NaN. */
function paint(canvas, values, side, top) {
  const image = new ImageData(side, side);
  for (let at = 0; at < values.length; at++) {
    if (Number.isNaN(values[at])) continue;
    image.data.set(CHANNELS[colourStep(strengthOf(values[at], top))], 4 * at);
    image.data[4 * at + 3] = 255;
  }
  Object.assign(canvas, { width: side, height: side }).getContext("2d").putImageData(image, 0, 0);
}

/** The n x n values on a smaller square. Each cell takes its largest, so that no strong edge is lost. */
function pooled(values, side) {
  if (side >= n) return values;
  const cells = new Float32Array(side * side).fill(NaN);
  for (let query = 0; query < n; query++) {
    for (let key = 0; key < n; key++) {
      const at = Math.floor((query * side) / n) * side + Math.floor((key * side) / n), value = values[query * n + key];
      if (value >= 0 && !(cells[at] >= value)) cells[at] = value;
    }
  }
  return cells;
}

/** Gradient stops for a scale whose colours follow the square root. */
const rootStops = (colourAt) => range(17).map((step) => `${colourAt(step / 16)} ${100 * (step / 16) ** 2}%`);

function showLegend(low, high, gradient = rootStops(colour)) {
  byId("legend").hidden = low === undefined;
  byId("roles").replaceChildren();
  byId("bottom").textContent = +low?.toPrecision(3);
  byId("top").textContent = +high?.toPrecision(3);
  byId("scale").style.background = `linear-gradient(to right, ${gradient})`;
}

/** Shows what `describe(event)` gives beside the pointer, for as long as that is over `target`. */
function addReadout(target, describe) {
  const readout = byId("readout");
  target.addEventListener("pointerleave", () => (readout.hidden = true));
  target.addEventListener("pointermove", (event) => {
    const parts = describe(event);
    readout.hidden = !parts;
    if (!parts) return;
    readout.replaceChildren(...parts);
    readout.style.left = `${clamp(event.clientX + 12, 0, innerWidth - readout.offsetWidth)}px`;
    readout.style.top = `${Math.max(0, event.clientY - 12 - readout.offsetHeight)}px`;
  });
}

/** As scrollIntoView, which would scroll a notebook too. Labels cover the stage's `left` and `top`. */
function scrollToShow(target, left = 0, top = 0) {
  const stage = byId("detail"), frame = stage.getBoundingClientRect(), box = target.getBoundingClientRect(), margin = 20;
  const shift = (start, end, low, high) => Math.min(start - low - margin, Math.max(0, end + margin - high));
  stage.scrollLeft += shift(box.left, box.right, frame.left + left, frame.left + stage.clientWidth);
  stage.scrollTop += shift(box.top, box.bottom, frame.top + top, frame.top + stage.clientHeight);
}

function describeEdge(query, key, value) {
  const amount = Number.isNaN(value) ? "no edge" : `${state.quantity} ${format(value)}`;
  return [`Query ${query} `, tokenLabel(query), ` reads key ${key} `, tokenLabel(key), element("br"), element("strong", {}, amount)];
}
