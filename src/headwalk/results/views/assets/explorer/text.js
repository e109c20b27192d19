// The input as running text, coloured by what the chosen query reads.
let textRow;
const textButtons = data.tokens.map((_, token) => {
  const button = element("button", { tabIndex: -1, onclick: (event) => choose({ [event.shiftKey ? "key" : "query"]: token }) }, tokenLabel(token));
  addReadout(button, () => describeEdge(state.query, token, textRow[token]));
  return button;
});
byId("text").append(...textButtons.flatMap((button, token) => (data.tokens[token].endsWith("\\n") ? [button, element("br")] : [button])));

let lastKey;

function drawText() {
  textRow = shownRow(state.query);
  const top = largest(textRow);
  textButtons.forEach((button, token) => {
    const isAbsent = Number.isNaN(textRow[token]);
    button.style.cssText = isAbsent ? "" : tinted("var(--accent)", strengthOf(textRow[token], top));
    button.className = [isAbsent && "absent", token === state.query && "query", token === state.key && "key"].filter(Boolean).join(" ");
  });
  // Follow whichever end has just moved.
  scrollToShow(textButtons[lastKey !== undefined && lastKey !== state.key ? state.key : state.query]);
  lastKey = state.key;
  showLegend(0, top, rootStops((strength) => tint("var(--accent)", strength)));
  byId("hint").textContent = "Click for the query and Shift-click for the key, or use ↑ ↓ and ← →.";
}
