// The heatmap with its labels, and the token graph beside it.
const SMALLEST_LABEL = 13, LARGEST_CELL = 44;
const mapCanvas = document.querySelector("#map canvas");
const longestLabel = Math.max(...data.tokens.map((token) => token.length));

const mapOf = remembering((index, heads, quantity, changes) => {
  const values = layerAt(index).matrix(heads, quantity, changes);
  // No patch gets much of a row, so an image's scale ends at its largest value.
  const top = quantity === "attention" && !isOneImage ? 1 : largest(values);
  const threeStrongest = range(n).map((query) => {
    const row = values.subarray(query * n, (query + 1) * n), best = [];
    for (let key = 0; key < n; key++) {
      if (!(row[key] > (row[best[2]] ?? 0))) continue;
      best.push(key);
      best.sort((a, b) => row[b] - row[a]).splice(3);
    }
    return best;
  });
  return { values, top, threeStrongest, paintedAt: 0 };
});
const shownMap = () => mapOf(state.layer, chosenHeads(), state.quantity, whatIf());

/** Sizes the map to fit the stage. If its cells are then too small for labels, only some tokens get one. */
const layOutMap = remembering((isZoomed, width, height) => {
  const graph = clamp(Math.round(0.15 * width), 50, 170), text = 8 * longestLabel + 12;
  const sized = (labels) => ({ labels, cell: Math.min((width - graph - labels - 8) / n, (height - Math.min(labels, 84) - 8) / n) });
  let { labels, cell } = sized(clamp(text, 44, width < 600 ? 76 : 104));
  const isNumbered = isZoomed || cell < SMALLEST_LABEL;
  if (isNumbered) ({ labels, cell } = sized(width < 600 ? 84 : 112));
  cell = isZoomed ? clamp(cell, 18, LARGEST_CELL) : clamp(cell, 60 / n, LARGEST_CELL);
  if (cell >= 6) cell = Math.floor(cell);
  const label = Math.max(cell, SMALLEST_LABEL), side = n * cell;
  const every = cell >= SMALLEST_LABEL ? 1 : [2, 5, 10, 20, 50, 100, 200, 500].find((step) => step * cell >= 16) ?? n;
  byId("grid").style.setProperty("--label", `${label}px`);
  byId("grid").classList.toggle("numbered", isNumbered && !isOneImage);
  byId("keys").style.cssText = `width: ${side}px; height: ${Math.min(labels, 84)}px`;
  byId("queries").style.cssText = `width: ${labels}px; height: ${side}px`;
  byId("graph").style.cssText = `width: ${graph}px; height: ${side}px`;
  mapCanvas.style.cssText = `width: ${side}px; height: ${side}px`;
  const start = (token) => clamp((token + 0.5) * cell - label / 2, 0, side - label);
  range(n).forEach((token) => {
    byId("queries").children[token].style.top = byId("keys").children[token].style.left = `${start(token)}px`;
  });
  // How many tokens are in view at once.
  const span = isZoomed ? Math.min(n, height / cell) : n;
  return { cell, graph, span, every, label, start, pixels: Math.min(n, Math.floor(side)) };
});
const mapLayout = () => layOutMap(state.form === "zoomed", byId("detail").offsetWidth, byId("detail").offsetHeight);

function arc(query, key, { cell, graph, span }, attributes) {
  const x = graph - 6, from = (key + 0.5) * cell, to = (query + 0.5) * cell;
  const reach = 14 + (graph - 26) * Math.min(1, Math.abs(query - key) / span) ** 0.7;
  const d = query === key ? `M${x},${to} c-16,-9 -16,9 0,0` : `M${x},${from} A${reach},${Math.abs(to - from) / 2} 0 0 ${+(key > query)} ${x},${to}`;
  return shape("path", { d, ...attributes });
}

function drawGraph({ values, top, threeStrongest }, layout) {
  const { cell, graph, span } = layout, widest = clamp(cell / 4, 2, 3.5), faintest = Math.min(1, Math.sqrt(20 / span));
  const weighted = (query, key) => {
    const size = strengthOf(values[query * n + key], top);
    const role = query !== state.query ? "" : key === state.key ? "chosen edge" : "chosen";
    // The chosen edge differs in colour alone, so that it does not look stronger than it is.
    const opacity = role === "chosen edge" ? 1 : role ? 0.25 * faintest + 0.75 * size : (0.08 + 0.3 * size) * faintest;
    return arc(query, key, layout, { class: role, "data-query": query, "data-key": key, "stroke-width": 0.5 + widest * size, opacity });
  };
  const own = strongestKeys(values.subarray(state.query * n, (state.query + 1) * n));
  const nodes = (cell >= 6 ? range(n) : [state.query]).map((token) => {
    const node = shape("circle", { cx: graph - 6, cy: (token + 0.5) * cell, r: clamp(cell / 4, 2.5, 4.5), class: token === state.query ? "chosen" : "" });
    node.addEventListener("click", () => choose({ query: token }));
    return node;
  });
  // Arcs that leave the view, or too many of them, would only blur the rest.
  const background = (query) => threeStrongest[query].slice(0, span > 128 ? 1 : 3).filter((key) => Math.abs(query - key) < span);
  const widthOf = (effect) => 1 + (3 * Math.abs(effect)) / Math.abs(effectEdges[0].change);
  byId("graph").replaceChildren(
    ...range(n).filter((query) => query !== state.query).flatMap((query) => background(query).map((key) => weighted(query, key))),
    ...own.slice(0, 64).reverse().filter((key) => key !== state.key).map((key) => weighted(state.query, key)),
    ...(own.includes(state.key) ? [weighted(state.query, state.key)] : []),
    ...shownEffects().map(({ query, key, change }) => arc(query, key, layout, { class: `effect ${effectClass(change)}`, "stroke-width": widthOf(change) })),
    ...nodes,
  );
}

function drawMap() {
  const map = shownMap(), layout = mapLayout(), { cell, every, label, start, pixels } = layout;
  if (map.paintedAt !== pixels) paint(mapCanvas, pooled(map.values, pixels), (map.paintedAt = pixels), map.top);
  for (const [list, chosen] of [["queries", state.query], ["keys", state.key]]) {
    [...byId(list).children].forEach((button, token) => {
      button.ariaPressed = token === chosen;
      button.hidden = token !== chosen && (token % every > 0 || Math.abs(start(token) - start(chosen)) < label - 0.01);
    });
  }
  const box = (query, key, size) =>
    `top: ${(query + 0.5) * cell - size / 2}px; left: ${(key + 0.5) * cell - size / 2}px; width: ${size}px; height: ${size}px`;
  byId("chosen-row").style.cssText = `top: ${state.query * cell}px; height: ${cell}px`;
  byId("chosen-cell").style.cssText = box(state.query, state.key, Math.max(cell, 5));
  byId("marks").replaceChildren(...shownEffects().map(({ query, key, change }) =>
    element("div", { className: effectClass(change), style: box(query, key, Math.max(0.7 * cell, 10)) })));
  drawGraph(map, layout);
  if (state.form === "zoomed") scrollToShow(byId("chosen-cell"), byId("side").offsetWidth, byId("keys").offsetHeight);
  showLegend(0, map.top);
  byId("hint").textContent = `Click a cell, or use ↑ ↓ for the query and ← → for the key.${shownEffects().length ? " Rings and dashed arcs are edges with an effect." : ""}`;
}

function cellUnder(event) {
  const { left, top, width } = mapCanvas.getBoundingClientRect();
  const token = (offset) => clamp(Math.floor((offset * n) / width), 0, n - 1);
  return { query: token(event.clientY - top), key: token(event.clientX - left) };
}

for (const [list, end] of [["queries", "query"], ["keys", "key"]]) {
  byId(list).append(...data.tokens.map((text, token) => {
    const button = element("button", { className: "token", tabIndex: -1, title: `${token}: ${text}`, onclick: () => choose({ [end]: token }) }, tokenLabel(token));
    button.dataset.place = token;
    return button;
  }));
}
mapCanvas.addEventListener("click", (event) => choose(cellUnder(event)));
addReadout(mapCanvas, (event) => {
  const { query, key } = cellUnder(event);
  return describeEdge(query, key, shownMap().values[query * n + key]);
});
