// The grid of layers and heads that the page opens on, and the panel that previews one of them.
const ROLES = { previous_token_score: "#2f9bff", duplicate_token_score: "#f0a000", induction_score: "#e0409a" };
const statistic = (name, index, head) => data.layers[index].statistics[name]?.[head] ?? NaN;
const hasStatistic = (name) => data.layers.some((layer) => name in layer.statistics);
const everyHead = (of) => data.layers.flatMap((layer, index) => range(layer.heads).map((head) => of(index, head)));
const mostHeads = Math.max(...data.layers.map((layer) => layer.heads));

function byStatistic(name, label, top) {
  const { reading } = data.statistics[name], value = (index, head) => statistic(name, index, head);
  return { label, reading, value, style: (index, head) => filled(value(index, head) / top), legend: () => showLegend(0, top, data.colours) };
}

function byRole() {
  const role = (index, head) => Object.keys(ROLES).reduce((a, b) => (statistic(b, index, head) > statistic(a, index, head) ? b : a));
  const value = (index, head) => statistic(role(index, head), index, head);
  return {
    label: "head role",
    reading: "Each head has the colour of its highest role score, and is fainter where that is low. A role's score is the share of the head's attention on the token just before, on earlier copies of the query's token, or on the tokens that followed those copies (induction). The last two need text that repeats.",
    value,
    style: (index, head) => tinted(ROLES[role(index, head)], 1.4 * (value(index, head) || 0)),
    legend() {
      showLegend();
      const names = Object.entries(ROLES).flatMap(([name, hue]) => [element("i", { style: `background: ${hue}` }), data.statistics[name].label]);
      byId("roles").append(...names);
    },
  };
}

function byEffect() {
  const totals = new Map();
  for (const { layer, head, change } of effectEdges) totals.set(headName(layer, head), (totals.get(headName(layer, head)) ?? 0) + change);
  const value = (index, head) => totals.get(headName(data.layers[index].number, head)) ?? NaN;
  const top = largest([...totals.values()].map(Math.abs));
  return {
    label: "edge effects",
    decimals: clamp(1 - Math.floor(Math.log10(top)), 0, 6),
    reading: "The sum of the effects of this head's edges, among those that the result kept, and exact where they were verified. It is not the effect of removing the head.",
    value,
    style: (index, head) => tinted(`var(--${effectClass(value(index, head))})`, Math.abs(value(index, head) || 0) / top),
    legend: () => showLegend(-top, top, [tint("var(--lowers)", 1), "var(--panel)", tint("var(--raises)", 1)]),
  };
}

const COLOURINGS = {
  sink_score: byStatistic("sink_score", "sink score", 1),
  ...(hasStatistic("first_token_score") && { first_token_score: byStatistic("first_token_score", "first-token score", 1) }),
  entropy: byStatistic("entropy", "entropy", largest(everyHead((index, head) => statistic("entropy", index, head)))),
  ...(hasStatistic("induction_score") && { role: byRole() }),
  ...(data.effects && { effects: byEffect() }),
};
if (data.effects) START.colouring = "effects";

const drawHeads = remembering((name, width, height) => {
  const colouring = COLOURINGS[name], grid = byId("heads");
  const rowHeight = clamp(Math.floor((height - 20) / data.layers.length) - 1, 14, width < 600 ? 48 : 72);
  grid.style.gridTemplate = `16px repeat(${data.layers.length}, ${rowHeight}px) / 56px repeat(${mostHeads}, minmax(12px, 96px))`;
  grid.replaceChildren();
  const cellWidth = (grid.clientWidth - 56) / mostHeads;
  const button = (index, head, properties, ...text) => {
    const made = element("button", { ...properties, tabIndex: -1, onclick: () => choose({ view: "head", layer: index, head }) }, ...text);
    Object.assign(made.dataset, { index, head });
    made.style.gridArea = `${index + 2} / ${head + 2}`;
    return made;
  };
  const cell = (index, head) => {
    const own = headName(data.layers[index].number, head), value = colouring.value(index, head);
    const text = Number.isNaN(value) ? "" : value.toFixed(colouring.decimals ?? 2);
    const parts = cellWidth < 8 + 5.5 * text.length ? [] : rowHeight < 34 || cellWidth < 44 ? [text] : [element("b", {}, own), text];
    return button(index, head, { className: "cell", style: colouring.style(index, head), ariaLabel: `Head ${own}`, title: `${own} ${text}` }, ...parts);
  };
  grid.append(
    element("span", {}, "head"),
    ...range(mostHeads).map((head) => element("span", {}, head)),
    ...data.layers.map(({ number }, index) => button(index, ALL, { className: "layer-name", title: `All heads of layer ${number}` }, `layer ${number}`)),
    ...everyHead(cell),
  );
});

const paintPreview = remembering((index, head) => {
  const layer = layerAt(index), side = Math.min(n, 200);
  const values = layer.matrix(head === ALL ? range(layer.heads) : [head], "attention", { temperature: 1, causal: layer.causal });
  paint(byId("preview"), pooled(values, side), side, isOneImage ? largest(values) : 1);
});
let previewTimer, previewed;

function drawPreview(index, head) {
  const { number, heads, statistics } = data.layers[index], own = head === ALL ? range(heads) : [head];
  byId("preview-name").textContent = head === ALL ? `Layer ${number}, mean of its heads` : `Head ${headName(number, head)}`;
  byId("preview-values").replaceChildren(...Object.keys(data.statistics).sort(byColouringOrder).filter((name) => name in statistics).map((name) => {
    const mean = own.reduce((sum, each) => sum + statistic(name, index, each), 0) / own.length;
    const label = COLOURINGS[name]?.label ?? data.statistics[name].label.toLowerCase();
    return barRow([label], 0, Number.isNaN(mean) ? "none" : mean.toFixed(3), { title: data.statistics[name].reading });
  }));
  // A long input's pattern takes a moment, so wait until the pointer rests.
  clearTimeout(previewTimer);
  byId("preview").style.opacity = previewed === headName(index, head) ? 1 : 0.3;
  previewTimer = setTimeout(() => {
    paintPreview(index, head);
    previewed = headName(index, head);
    byId("preview").style.opacity = 1;
  }, n > 128 ? 120 : 0);
}

function byColouringOrder(a, b) {
  const order = [...Object.keys(COLOURINGS), ...Object.keys(ROLES)];
  return order.indexOf(a) - order.indexOf(b);
}

const currentCell = () => byId("heads").querySelector(`[data-index="${state.layer}"][data-head="${state.head}"]`);

function drawOverview() {
  const stage = byId("overview"), colouring = COLOURINGS[state.colouring];
  drawCircuit();
  // Where the edges come under the grid, leave room for their beginning.
  const isStacked = data.effects && byId("circuit").offsetLeft <= byId("heads").offsetLeft;
  drawHeads(state.colouring, stage.offsetWidth, stage.offsetHeight * (isStacked ? 0.4 : 1));
  const current = currentCell();
  for (const button of byId("heads").querySelectorAll("button")) {
    button.classList.toggle("current", button === current);
    button.tabIndex = button === current ? 0 : -1;
  }
  colouring.legend();
  byId("reading").textContent = `Colour: ${colouring.label}. ${colouring.reading}`;
  byId("hint").textContent = "Click a head to open it, or a layer for all its heads. Or use the arrow keys and Enter.";
  drawPreview(state.layer, state.head);
}

function moveInOverview(down, right) {
  choose({ layer: state.layer + down, head: state.head + right });
  currentCell().focus();
}

byId("heads").addEventListener("pointerover", ({ target }) => {
  const place = target.closest("button")?.dataset;
  if (place) drawPreview(+place.index, +place.head);
});
byId("heads").addEventListener("pointerleave", () => state.view === "overview" && drawPreview(state.layer, state.head));
