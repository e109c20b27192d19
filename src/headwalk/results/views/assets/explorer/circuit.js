// The largest edges of an edge_effects result, from all layers: one arrow each, from its key to its query.
const CIRCUIT_EDGES = 30;

function openEdge({ layer, head, query, key }) {
  choose({ view: "head", layer: data.layers.findIndex(({ number }) => number === layer), head, query, key });
}

function circuitArrow(edge, y, xOf, top, width) {
  const from = xOf(edge.key), to = xOf(edge.query), back = to > from ? -9 : 9, name = headName(edge.layer, edge.head);
  const stroke = 1 + (4 * Math.abs(edge.change)) / top;
  const line = from === to
    ? [shape("path", { d: `M${from},${y} a7,6 0 1 1 0,0.1`, "stroke-width": stroke })]
    : [
      shape("path", { d: `M${from},${y} H${to + back}`, "stroke-width": stroke }),
      shape("polygon", { points: `${to},${y} ${to + back},${y - 6} ${to + back},${y + 6}` }),
    ];
  const description = `${name}: query ${edge.query} ${data.tokens[edge.query]} reads key ${edge.key} ${data.tokens[edge.key]}`;
  const arrow = shape(
    "g",
    { class: effectClass(edge.change), tabindex: 0, role: "button" },
    shape("title", {}, description),
    shape("rect", { y: y - 9, width, height: 18 }),
    shape("text", { x: 2, y: y + 4 }, name),
    shape("text", { x: 104, y: y + 4, "text-anchor": "end" }, signed(edge.effect)),
    shape("text", { x: 168, y: y + 4, "text-anchor": "end" }, "exact" in edge ? signed(edge.exact) : ""),
    shape("circle", { cx: from, cy: y, r: 3.5 }),
    ...line,
  );
  arrow.addEventListener("click", () => openEdge(edge));
  arrow.addEventListener("keydown", (event) => event.key === "Enter" && openEdge(edge));
  return arrow;
}

function drawCircuit() {
  if (!data.effects) return;
  byId("circuit").hidden = false;
  const { metric, mode, input, notes } = data.effects, top = Math.abs(effectEdges[0].change);
  const edges = effectEdges.slice(0, CIRCUIT_EDGES).sort((a, b) => a.layer - b.layer || a.head - b.head);
  const tokens = [...new Set(edges.flatMap(({ query, key }) => [query, key]))].sort((a, b) => a - b);
  const isVerified = edges.some((edge) => "exact" in edge), left = isVerified ? 190 : 126, above = 76;
  const gap = clamp((byId("circuit").clientWidth - left - 60) / tokens.length, 18, 48);
  const xOf = (token) => left + gap * tokens.indexOf(token);
  const width = left + gap * tokens.length + 50, height = above + 18 * edges.length + 4;
  byId("circuit-note").replaceChildren(
    `${isVerified ? "Change" : "Estimated change"} in ${metric} if one edge of input ${input} is knocked out (${mode}): `,
    element("span", { className: "lowers" }, "it falls, so the edge helps"),
    ", or ",
    element("span", { className: "raises" }, "it rises"),
    `. ${isVerified ? "An arrow's colour and width follow the exact knockout, where there is one" : "No estimate was checked"}. Arrows run from key to query. `,
    effectEdges.length > edges.length ? `These are the largest ${edges.length} of ${effectEdges.length}; each head's map marks all of its own. ` : "",
    notes.join(" "),
  );
  const heading = (x, text, anchor) => shape("text", { x, y: above - 6, "text-anchor": anchor }, text);
  byId("circuit-edges").style.cssText = `width: ${width}px; height: ${height}px`;
  byId("circuit-edges").replaceChildren(
    heading(2, "head", "start"),
    heading(104, "estimate", "end"),
    heading(168, isVerified ? "exact" : "", "end"),
    ...tokens.flatMap((token) => [
      shape("path", { class: "guide", d: `M${xOf(token)},${above} V${height}` }),
      shape("text", { transform: `translate(${xOf(token) + 2} ${above - 4}) rotate(-50)` }, `${token} ${[...data.tokens[token].trim()].slice(0, 11).join("")}`),
    ]),
    ...edges.map((edge, place) => circuitArrow(edge, above + 12 + 18 * place, xOf, top, width)),
  );
}
