// Figures as text and as lengths, and text as a filter compares it.

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const count = (value) => Math.round(value).toLocaleString("en-US");
export const plural = (value, noun, nouns = `${noun}s`) => `${count(value)} ${value === 1 ? noun : nouns}`;
export const percent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);
/** Joins those of `parts` that are not empty. */
export const joined = (separator, ...parts) => parts.filter(Boolean).join(separator);

export function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${count(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`;
}

export function bytes(size) {
  const power = clamp(Math.floor(Math.log2(size || 1) / 10), 0, 4);
  const value = size / 1024 ** power;
  return `${Number(value.toFixed(value < 100 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Returns a round length above `length`, so that a scale changes seldom. */
export function roomFor(length, limit) {
  const power = 2 ** Math.ceil(Math.log2(Math.max(64, 1.05 * length)));
  return Math.max(length, Math.min(limit, 0.75 * power >= 1.05 * length ? 0.75 * power : power));
}

/** Returns `text` without case or accents, as _base/search.py does for stored conversations. */
export const folded = (text) =>
  text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toUpperCase().toLowerCase().replaceAll("ς", "σ");
export const filterWords = (text) => folded(text).match(/\S+/g) ?? [];
