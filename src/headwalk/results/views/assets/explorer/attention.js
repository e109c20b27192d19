// Works out a layer's attention a row at a time, from q and k or from stored scores, as engine/tiles.py does.
class Layer {
  constructor(index) {
    Object.assign(this, { index }, data.layers[index], unpack(document.querySelectorAll("script.layer")[index].textContent));
    if (!this.present) return;
    // Only the edges that are present have a score, so find where each row's begin.
    this.starts = new Uint32Array(this.heads * n);
    for (let row = 0, count = 0; row < this.starts.length; row++) {
      this.starts[row] = count;
      for (let key = 0; key < n; key++) count += bit(this.present, row * n + key);
    }
  }

  /** Each of these fills in one row's scores up to key `last`, and says which edges outlast the softmax. */
  storedScores(head, query, last, scores, kept) {
    const row = head * n + query;
    for (let key = 0, at = this.starts[row]; key <= last; key++) {
      if (!bit(this.present, row * n + key)) continue;
      scores[key] = this.scores[at];
      kept[key] = bit(this.kept, at++);
    }
  }

  productScores(head, query, last, scores, kept) {
    const { q, k, width, slots, scale, softcap } = this, row = head * n + query;
    const group = Math.floor((head * this.groups) / this.heads), rowScale = this.rowScale?.[row] ?? 1;
    const first = slots[query] - (this.before ?? Infinity), final = slots[query] + (this.after ?? Infinity);
    for (let key = 0; key <= last; key++) {
      if (slots[key] < first || slots[key] > final) continue;
      let product = 0;
      for (let at = 0, a = row * width, b = (group * n + key) * width; at < width; at++) product += q[a + at] * k[b + at];
      scores[key] = (softcap ? Math.tanh((product * scale) / softcap) * softcap : product * scale) * rowScale;
      kept[key] = 1;
    }
    for (const [sets, table, value] of [[this.masked, scores, -Infinity], [this.dropped, kept, 0]]) {
      for (const edges of sets.filter((set) => bit(set.rows, row))) {
        for (let key = 0; key <= last; key++) if (bit(edges.keys, key)) table[key] = value;
      }
    }
  }

  /** One head's log-attention for one query under the what-ifs, with -Infinity where it has no edge. */
  logRow(head, query, { temperature, causal }) {
    const logs = new Float64Array(n).fill(-Infinity), kept = new Uint8Array(n), last = causal ? query : n - 1;
    this[this.present ? "storedScores" : "productScores"](head, query, last, logs, kept);
    const sink = this.sinks?.[head] ?? -Infinity;
    let highest = sink;
    for (let key = 0; key <= last; key++) highest = Math.max(highest, (logs[key] /= temperature));
    if (highest === -Infinity) return logs;
    let total = Math.exp(sink - highest);
    for (let key = 0; key <= last; key++) total += Math.exp(logs[key] - highest);
    const shift = highest + Math.log(total / (this.mass?.[head * n + query] ?? 1));
    for (let key = 0; key <= last; key++) logs[key] = kept[key] ? logs[key] - shift : -Infinity;
    return logs;
  }

  /** The norm of what these heads, with these weights, carry from one key. */
  contribution(key, heads, weights) {
    const start = (key * this.heads * (this.heads + 1)) / 2;
    let square = 0;
    for (let i = 0; i < heads.length; i++) {
      const row = start + (heads[i] * (heads[i] + 1)) / 2;
      for (let j = 0; j <= i; j++) square += (i === j ? 1 : 2) * weights[i] * weights[j] * this.grams[row + heads[j]];
    }
    return Math.sqrt(Math.max(0, square));
  }

  /** One query's mean attention over `heads`, or their joint contribution. NaN where none of them has the edge. */
  row(query, heads, quantity, whatIf) {
    const logs = heads.map((head) => this.logRow(head, query, whatIf));
    const values = new Float64Array(n).fill(NaN), weights = new Float64Array(heads.length);
    for (let key = 0; key < n; key++) {
      let exists = false, total = 0;
      for (let i = 0; i < heads.length; i++) {
        exists ||= logs[i][key] !== -Infinity;
        total += weights[i] = exists ? Math.exp(logs[i][key]) : 0;
      }
      if (exists) values[key] = quantity === "attention" ? total / heads.length : this.contribution(key, heads, weights);
    }
    return values;
  }

  matrix(heads, quantity, whatIf) {
    const values = new Float32Array(n * n);
    for (let query = 0; query < n; query++) values.set(this.row(query, heads, quantity, whatIf), query * n);
    return values;
  }
}

/** Keeps the last result, for as long as the arguments stay the same. */
function remembering(work) {
  let known, result;
  return (...parts) => {
    const asked = JSON.stringify(parts);
    if (asked !== known) [result, known] = [work(...parts), asked];
    return result;
  };
}

const layerAt = remembering((index) => new Layer(index));
const largest = (values) => values.reduce((top, value) => (value > top ? value : top), 0) || 1;
const strongestKeys = (row) => range(n).filter((key) => row[key] > 0).sort((a, b) => row[b] - row[a]);
