// Each image twice: once to choose the query on, and once with that query's row over its patches.
let pictureRow;

function pictureFigure(picture, end) {
  const { size: [height, width], step: [high, wide], origin: [top, left], columns } = picture;
  const target = (name, token, style = "") => {
    const made = element(name, { style, onclick: () => choose({ [end]: token }) });
    addReadout(made, () => (end === "key" ? describeEdge(state.query, token, pictureRow[token]) : [`Query ${token} `, tokenLabel(token)]));
    return made;
  };
  const cells = picture.cells.map((token, place) => {
    const y = top + Math.floor(place / columns) * high, x = left + (place % columns) * wide;
    return target("div", token, `top: ${(100 * y) / height}%; left: ${(100 * x) / width}%; height: ${(100 * high) / height}%; width: ${(100 * wide) / width}%`);
  });
  const added = picture.added.map((token) => target("button", token));
  const caption = element("figcaption"), image = element("img", { src: picture.source, alt: "The image that the model saw, in grey", width, height, style: "height: auto" });
  const figure = element("figure", { className: `of-${end}` }, caption, element("div", { className: "picture" }, image, ...cells), element("div", { className: "added" }, ...added));
  return { picture, end, figure, caption, cells, added };
}

const figures = data.pictures.flatMap((picture) => [pictureFigure(picture, "key"), pictureFigure(picture, "query")]);
byId("pictures").append(...figures.map(({ figure }) => figure));

function drawPictures() {
  pictureRow = shownRow(state.query);
  // The scale is the patches' own, since a class token or a register often takes most of the row.
  const top = largest(data.pictures.flatMap(({ cells }) => cells.map((token) => pictureRow[token])));
  const width = byId("detail").offsetWidth - 44, height = byId("detail").offsetHeight - 64;
  for (const { picture, end, figure, caption, cells, added } of figures) {
    const isKey = end === "key", side = Math.min(0.62 * width, (height * picture.size[1]) / picture.size[0]);
    figure.style.width = `${isKey ? side : Math.min(side, width - side)}px`;
    caption.replaceChildren(...(isKey ? ["What ", tokenLabel(state.query), " reads. Click a key."] : ["Click a query."]));
    picture.cells.forEach((token, place) => {
      const strength = strengthOf(pictureRow[token], top), [red, green, blue] = CHANNELS[colourStep(strength)];
      cells[place].className = token === state[end] ? end : "";
      if (isKey) cells[place].style.background = Number.isNaN(strength) ? "" : `rgb(${red} ${green} ${blue} / 0.68)`;
    });
    picture.added.forEach((token, place) => {
      added[place].className = token === state[end] ? end : "";
      added[place].replaceChildren(tokenLabel(token), isKey ? ` ${format(pictureRow[token] || 0)}` : "");
    });
  }
  showLegend(0, top);
  byId("hint").textContent = "The arrow keys move the key, and with Shift the query. The colours are scaled to the patches alone.";
}

/** The token that lies one step away on an image. Up from the top row leads to the tokens before the patches. */
function stepOnPicture(token, down, right) {
  const picture = data.pictures.find(({ cells, added }) => cells.includes(token) || added.includes(token));
  if (!picture) return token + down + right;
  const { cells, rows, columns } = picture, place = cells.indexOf(token);
  if (place < 0) return down > 0 ? cells[0] : token + right;
  const row = Math.floor(place / columns) + down, column = clamp((place % columns) + right, 0, columns - 1);
  if (row < 0) return cells[0] > 0 ? cells[0] - 1 : token;
  if (row >= rows) return cells.at(-1) < n - 1 ? cells.at(-1) + 1 : token;
  return cells[row * columns + column];
}
