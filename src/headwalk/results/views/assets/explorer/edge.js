// The side panel: the chosen edge's values, what it writes, and the heads that make it up.
function drawValues(layer, weights) {
  const heads = chosenHeads(), own = heads.map((head) => weights[head]), isAll = state.head === ALL;
  for (const end of ["query", "key"]) {
    byId(`${end}-place`).textContent = state[end];
    byId(`${end}-text`).textContent = data.tokens[state[end]];
  }
  byId("attention").textContent = format(own.reduce((a, b) => a + b) / heads.length);
  byId("contribution").textContent = layer.grams ? format(layer.contribution(state.key, heads, own)) : "not defined here";
  byId("definition").textContent =
    `Contribution is the length of the vector that this edge adds to the query's state: attention times the key's value, through the output weights${isAll ? ", summed over heads. Attention is the heads' mean" : ""}.` +
    (layer.grams ? "" : ` Here ${layer.noContribution}.`);
  const effects = shownEffects().filter(({ query, key }) => query === state.query && key === state.key);
  byId("edge-effects").replaceChildren(...effects.slice(0, 3).map((edge) => element(
    "p",
    { className: `value ${effectClass(edge.change)}`, title: `The change in ${data.effects.metric} if this edge is knocked out. What-ifs do not change it.` },
    `Effect in ${headName(edge.layer, edge.head)}`,
    element("strong", {}, signed(edge.change) + ("exact" in edge ? "" : " (estimated)")),
  )));
}

/** The chosen head, or the one of a whole layer that contributes most to the chosen edge. */
function mainHead(layer, weights) {
  const size = (head) => (layer.grams ? layer.contribution(state.key, [head], [weights[head]]) : weights[head]);
  return chosenHeads().reduce((a, b) => (size(b) > size(a) ? b : a));
}

function drawWrites(layer, head, weights) {
  const start = (head * n + state.key) * layer.topCount;
  const reason = layer.noWrites ?? (weights[head] > 0 ? "" : "This edge has no attention, so it writes nothing.");
  byId("writes-name").textContent = reason ? "What it writes" : `What it writes in ${headName(layer.number, head)}`;
  byId("writes-note").textContent = reason ? `No top tokens. ${reason}` : [
    "Its five highest direct effects on the query's logits. Later layers are left out.",
    layer.topLogits[start] < 0 ? "It lowers every logit, so it favours these by lowering them least." : "",
    state.head === ALL ? `This head has the most ${layer.grams ? "contribution" : "attention"}.` : "",
    layer.isSoftCapped ? "They are before the model's soft cap." : "",
  ].filter(Boolean).join(" ");
  byId("writes").replaceChildren(...range(reason ? 0 : layer.topCount).map((rank) => {
    const logit = layer.topLogits[start + rank], name = element("bdi", {}, data.vocabulary[layer.topTokens[start + rank]]);
    return barRow([name], logit > 0 ? logit / layer.topLogits[start] : 0, signed(logit * weights[head] * layer.logitScales[head * n + state.query]));
  }));
}

function drawStrongest() {
  const row = shownRow(state.query), keys = strongestKeys(row).slice(0, 5);
  byId("strongest").replaceChildren(...keys.map((key) =>
    barRow([`${key} `, tokenLabel(key)], row[key] / row[keys[0]], format(row[key]), { className: key === state.key ? "current" : "", onclick: () => choose({ key }) })));
}

function drawMixture(layer, logs) {
  const highest = Math.max(...logs), terms = logs.map((log) => Math.exp(log - highest)), total = terms.reduce((a, b) => a + b);
  const exists = highest > -Infinity;
  byId("mixture-note").textContent = exists ? "Each head's share of the edge's attention, and so of its transport." : "There is no such edge: it is masked or removed.";
  byId("mixture").replaceChildren(...(exists ? terms : []).map((term, head) =>
    barRow([headName(layer.number, head)], term, (term / total).toFixed(4), { className: head === state.head ? "current" : "", onclick: () => choose({ head }) })));
}

function drawEdge() {
  const layer = currentLayer(), logs = range(layer.heads).map((head) => layer.logRow(head, state.query, whatIf())[state.key]);
  const weights = logs.map(Math.exp), head = mainHead(layer, weights);
  drawValues(layer, weights);
  drawWrites(layer, head, weights);
  drawParts(layer, head);
  drawStrongest();
  drawMixture(layer, logs);
}
