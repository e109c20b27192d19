// Reads the arrays that results/views/explorer_layer.py packs.
function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

const READERS = {
  bits: (bytes) => bytes,
  uint8: (bytes) => bytes,
  uint16: (bytes) => new Uint16Array(bytes.buffer),
  uint32: (bytes) => new Uint32Array(bytes.buffer),
  float32: (bytes) => new Float32Array(bytes.buffer),
  bfloat16: (bytes) => new Float32Array(new Uint32Array(new Uint16Array(bytes.buffer)).map((half) => half << 16).buffer),
};
const bit = (bits, at) => (bits[at >> 3] >> (at & 7)) & 1;
const unpack = (text) => JSON.parse(text, (_, value) => (value?.kind ? READERS[value.kind](fromBase64(value.bytes)) : value));
