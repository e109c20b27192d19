// Why the chosen key stands out in its row: the senders that raise and lower its score most, against the row's mean.
const PART_SIDES = ["query", "key"];

/** The chosen edge's place among those whose parts the layer holds, or a sentence that says why it has none. */
function findParts(layer, head) {
  if (layer.noParts) return layer.noParts;
  if (layer.causal && state.key > state.query) return "The model masks this edge, so it has no score.";
  const row = head * n + state.query, count = layer.partCounts[row];
  if (!count) return "An edit or a hook has changed this row's scores, so no parts add up to them.";
  const start = layer.partCounts.subarray(0, row).reduce((a, b) => a + b, 0);
  const rank = layer.partKeys.subarray(start, start + count).indexOf(state.key);
  if (rank >= 0) return count > 1 ? start + rank : "This is the only key that the query sees, so its score does not matter.";
  if (count < data.partKeysPerQuery) return "The model masks this edge, so it has no score.";
  const call = [layer.number, head, data.slots[state.query], data.slots[state.key], `batch=${data.row}`, 'against="mean"'];
  return `The page holds them only for each query's ${count} highest-scoring keys. For another, call run.explain_score(${call.join(", ")}).`;
}

/** One side's parts by name, the highest first, and then what all the others come to. */
function sideParts(layer, edge, side) {
  const start = (2 * edge + side) * layer.partsPerSide;
  const parts = range(layer.partsPerSide).map((rank) => [layer.partNames[layer.parts[start + rank]], layer.partValues[start + rank]]);
  const rest = parts.reduce((left, [, value]) => left - value, layer.partLeads[edge]);
  return layer.partNames.length > parts.length ? [...parts, ["the rest", rest]] : parts;
}

function partRow([name, value], reach) {
  const row = barRow([name], Math.abs(value) / reach, signed(value));
  row.querySelector(".bar").classList.add(effectClass(value));
  return row;
}

function drawParts(layer, head) {
  const edge = findParts(layer, head), has = typeof edge === "number";
  byId("parts-name").textContent = has ? `What sets its score in ${headName(layer.number, head)}` : "What sets its score";
  byId("parts").hidden = !has;
  const sides = PART_SIDES.map((_, side) => (has ? sideParts(layer, edge, side) : []));
  const reach = largest(sides.flat().map(([, value]) => Math.abs(value)));
  PART_SIDES.forEach((name, side) => byId(`${name}-parts`).replaceChildren(...sides[side].map((part) => partRow(part, reach))));
  byId("lead").textContent = has ? signed(layer.partLeads[edge]) : "";
  byId("parts-note").textContent = !has ? `No parts. ${edge}` : [
    "A softmax ignores what a part adds to every key alike, so each is shown less its mean over the keys that this query sees.",
    "Each side adds up to the whole.",
    layer.partsAreBeforeCap ? "They are before the model's soft cap." : "",
    state.temperature || state.flipped ? "What-ifs do not change them." : "",
  ].filter(Boolean).join(" ");
}
