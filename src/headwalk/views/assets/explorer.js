"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const n = data.tokens.length;
const CELL = Math.max(12, Math.min(28, Math.floor(600 / n)));
// A long input gets narrow columns, with no labels, so that its whole map fits the page.
const COLUMN = Math.min(CELL, Math.floor(640 / n));
const GRAPH_WIDTH = 170;
// What an entry of a layer's `states` says of its edge.
const MASKED = 0, DROPPED = 1, KEPT = 2;
const chosen = { query: n - 1, key: 0 };
let view;

const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const floats = (text) => (text === null ? null : new Float32Array(bytes(text).buffer));
const format = (value) => (value === 0 || value >= 1e-3 ? value.toFixed(4) : value.toExponential(2));

function currentLayer() {
  const layer = data.layers[byId("layer").selectedIndex];
  layer.arrays ??= { scores: floats(layer.scores), states: bytes(layer.states), mass: floats(layer.mass), grams: floats(layer.grams) };
  return layer;
}

/** Each head's log-attention under the what-ifs, with -Infinity where it has no edge. */
function logPatterns(layer, temperature, causal) {
  const { scores, states, mass } = layer.arrays;
  const logs = new Float64Array(scores.length).fill(-Infinity);
  for (let row = 0; row < layer.heads * n; row++) {
    const keys = [];
    for (let at = row * n; at <= row * n + (causal ? row % n : n - 1); at++) if (states[at] !== MASKED) keys.push(at);
    const terms = [...keys.map((at) => scores[at] / temperature), ...(layer.sinks ? [layer.sinks[Math.floor(row / n)]] : [])];
    const highest = Math.max(...terms);
    const logTotal = Math.log(terms.reduce((sum, term) => sum + Math.exp(term - highest), 0) / (mass ? mass[row] : 1));
    keys.forEach((at, place) => { if (states[at] === KEPT) logs[at] = terms[place] - highest - logTotal; });
  }
  return logs;
}

function edgeValues(query, key) {
  const { layer, logs, heads } = view;
  const weights = heads.map((head) => Math.exp(logs[(head * n + query) * n + key]));
  const exists = heads.some((head) => logs[(head * n + query) * n + key] > -Infinity);
  const contribution = () => {
    let square = 0;
    heads.forEach((a, i) => heads.forEach((b, j) => {
      square += weights[i] * weights[j] * layer.arrays.grams[(key * layer.heads + a) * layer.heads + b];
    }));
    return Math.sqrt(Math.max(0, square));
  };
  return { exists, attention: () => weights.reduce((a, b) => a + b) / heads.length, contribution };
}

function compute() {
  const layer = currentLayer();
  const temperature = 2 ** byId("temperature").valueAsNumber, causal = byId("causal").checked;
  const head = byId("head").selectedIndex - 1;
  view = { layer, logs: logPatterns(layer, temperature, causal), heads: head < 0 ? [...Array(layer.heads).keys()] : [head] };
  view.values = Array.from({ length: n * n }, (_, at) => {
    const edge = edgeValues(Math.floor(at / n), at % n);
    return edge.exists ? edge[byId("quantity").value]() : NaN;
  });
  view.top = byId("quantity").value === "attention" ? 1 : view.values.reduce((top, value) => (value > top ? value : top), 0) || 1;
  const changes = [temperature !== 1 && `temperature ${temperature.toFixed(2)}`, causal !== layer.causal && `causal mask ${causal ? "on" : "off"}`].filter(Boolean);
  byId("temperature-value").textContent = temperature.toFixed(2);
  byId("state").classList.toggle("what-if", changes.length > 0);
  byId("state").textContent = changes.length
    ? `What-if: ${changes.join(", ")}. The model did not compute this, and the values and earlier layers are unchanged.`
    : "This is what the model computed.";
  drawMap();
  drawChoice();
}

// Colour follows the square root, so that a sink does not hide every other edge.
const strength = (value) => Math.sqrt(Math.min(1, value / view.top));

function drawMap() {
  const context = document.querySelector("canvas").getContext("2d");
  view.values.forEach((value, at) => {
    context.fillStyle = Number.isNaN(value) ? "#eef0f2" : data.colours[Math.round(strength(value) * (data.colours.length - 1))];
    context.fillRect(at % n, Math.floor(at / n), 1, 1);
  });
  byId("middle").textContent = +(view.top / 4).toPrecision(3);
  byId("top").textContent = +view.top.toPrecision(3);
}

function shape(name, attributes) {
  const element = document.createElementNS(byId("graph").namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

function arc(query, key) {
  const x = GRAPH_WIDTH - 6, from = (key + 0.5) * CELL, to = (query + 0.5) * CELL, size = strength(view.values[query * n + key]);
  const reach = 14 + (GRAPH_WIDTH - 26) * (Math.abs(query - key) / n) ** 0.7;
  const d = query === key ? `M${x},${to} c-16,-9 -16,9 0,0` : `M${x},${from} A${reach},${Math.abs(to - from) / 2} 0 0 ${+(key > query)} ${x},${to}`;
  const role = query !== chosen.query ? "" : key === chosen.key ? "chosen edge" : "chosen";
  return shape("path", { d, class: role, "data-query": query, "stroke-width": 0.5 + 3.5 * size, opacity: role ? 0.25 + 0.75 * size : 0.08 + 0.3 * size });
}

function drawGraph() {
  const keysOf = (query) => [...data.tokens.keys()].filter((key) => view.values[query * n + key] > 0)
    .sort((a, b) => view.values[query * n + b] - view.values[query * n + a]);
  const others = [...data.tokens.keys()].filter((query) => query !== chosen.query);
  const nodes = data.tokens.map((_, token) => {
    const node = shape("circle", { cx: GRAPH_WIDTH - 6, cy: (token + 0.5) * CELL, r: 4.5, class: token === chosen.query ? "chosen" : "" });
    node.addEventListener("click", () => choose({ query: token }));
    return node;
  });
  byId("graph").replaceChildren(
    ...others.flatMap((query) => keysOf(query).slice(0, 3).map((key) => arc(query, key))),
    ...keysOf(chosen.query).reverse().map((key) => arc(chosen.query, key)),
    ...nodes,
  );
}

function element(name, properties) {
  return Object.assign(document.createElement(name), properties);
}

function drawMixture() {
  const logs = Array.from({ length: view.layer.heads }, (_, head) => view.logs[(head * n + chosen.query) * n + chosen.key]);
  const highest = Math.max(...logs), terms = logs.map((log) => Math.exp(log - highest)), total = terms.reduce((a, b) => a + b);
  const exists = highest > -Infinity;
  byId("mixture-note").textContent = exists ? "Each head's share of the edge's attention, and so of its transport." : "There is no such edge: it is masked or removed.";
  byId("mixture").replaceChildren(...(exists ? terms : []).flatMap((term, head) => [
    element("span", { textContent: `Head ${head}` }),
    element("span", { className: "bar", style: `width: ${100 * term}%` }),
    element("span", { className: "share", textContent: (term / total).toFixed(4) }),
  ]));
}

function drawChoice() {
  const { query, key } = chosen, edge = edgeValues(query, key);
  [...byId("queries").children].forEach((button, token) => button.setAttribute("aria-pressed", token === query));
  for (const list of ["queries", "keys"]) [...byId(list).children].forEach((button, token) => button.classList.toggle("key", token === key));
  byId("chosen-row").style.cssText = `top: ${query * CELL}px; height: ${CELL}px`;
  byId("chosen-cell").style.cssText = `top: ${query * CELL}px; left: ${key * COLUMN}px; width: ${COLUMN}px; height: ${CELL}px`;
  for (const [role, token] of Object.entries(chosen)) {
    byId(`${role}-place`).textContent = token;
    byId(`${role}-text`).textContent = data.tokens[token];
  }
  byId("attention").textContent = format(edge.attention());
  byId("contribution").textContent = view.layer.arrays.grams ? format(edge.contribution()) : "not defined here";
  drawGraph();
  drawMixture();
}

function choose(change) {
  Object.assign(chosen, change);
  drawChoice();
}

function openLayer() {
  const layer = currentLayer(), head = Math.max(0, byId("head").selectedIndex);
  byId("head").replaceChildren(new Option("all"), ...Array.from({ length: layer.heads }, (_, number) => new Option(number)));
  byId("head").selectedIndex = head <= layer.heads ? head : 0;
  byId("quantity").options[1].disabled = !layer.grams;
  if (!layer.grams) byId("quantity").selectedIndex = 0;
  const locked = layer.causal && !layer.knows_later_scores;
  if (locked || view?.layer.causal !== layer.causal) byId("causal").checked = layer.causal;
  byId("causal").disabled = locked;
  byId("causal").parentNode.title = locked ? "This layer's scores for later keys were not captured." : "";
  compute();
}

function start() {
  const canvas = Object.assign(document.querySelector("canvas"), { width: n, height: n, style: `width: ${n * COLUMN}px; height: ${n * CELL}px` });
  byId("grid").style.setProperty("--cell", `${CELL}px`);
  byId("keys").classList.toggle("unlabelled", COLUMN < CELL);
  byId("graph").style.cssText = `width: ${GRAPH_WIDTH}px; height: ${n * CELL}px`;
  byId("scale").style.background = `linear-gradient(to right, ${data.colours})`;
  byId("layer").append(...data.layers.map((layer) => new Option(layer.number)));
  for (const [list, role] of [["queries", "query"], ["keys", "key"]]) {
    byId(list).append(...data.tokens.map((text, token) => {
      const button = element("button", { className: "token", title: `${token}: ${text}`, onclick: () => choose({ [role]: token }) });
      button.append(element("bdi", { textContent: text }));
      return button;
    }));
  }
  const cellAt = (offset, size) => Math.max(0, Math.min(n - 1, Math.floor(offset / size)));
  canvas.addEventListener("click", (event) => choose({ query: cellAt(event.offsetY, CELL), key: cellAt(event.offsetX, COLUMN) }));
  byId("layer").addEventListener("input", openLayer);
  for (const id of ["head", "quantity", "temperature", "causal"]) byId(id).addEventListener("input", compute);
  byId("reset").addEventListener("click", () => {
    byId("temperature").value = 0;
    byId("causal").checked = view.layer.causal;
    compute();
  });
  openLayer();
}

start();
