// Building elements and formatting figures. Text enters the page only as text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "path"]);

/** h("button.primary", { onclick }, "Send"). Class names get the prefix "kva-". */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.map((name) => `kva-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

export const button = (label, title, onclick, kind = "") =>
  h(`button.button${kind}`, { type: "button", title, onclick }, label);

/** Leaves equal text alone, so that a selection in it survives and a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Keeps one part in `parent` for each item. `make` returns { el, update(item, index) }. */
export function repeat(parent, make) {
  const parts = [];
  return (items) => {
    for (const part of parts.splice(items.length)) part.el.remove();
    items.forEach((item, index) => {
      if (index === parts.length) parent.append(parts[parts.push(make()) - 1].el);
      parts[index].update(item, index);
    });
    return parts;
  };
}

/** Lays `element` over the part of its parent from `start` to `end`, of `whole`. */
export function stretch(element, start, end, whole) {
  element.hidden = end <= start;
  element.style.left = `${(100 * start) / whole}%`;
  element.style.width = `${(100 * (end - start)) / whole}%`;
}

/** A labelled figure. */
export function figure(label, title) {
  const value = h("b");
  return { el: h("span.figure", { title }, value, " ", label), set: (text) => setText(value, text) };
}

export function showState(element, state) {
  element.dataset.state = state;
  setText(element, state);
}

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const count = (value) => Math.round(value).toLocaleString("en-US");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);

export function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 1 ? `${count(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`;
}

export function bytes(size) {
  const power = clamp(Math.floor(Math.log2(size || 1) / 10), 0, 4);
  const value = size / 1024 ** power;
  return `${Number(value.toFixed(value < 100 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A round length above `length`, so that a scale changes seldom. */
export function roomFor(length, limit) {
  const power = 2 ** Math.ceil(Math.log2(Math.max(64, 1.05 * length)));
  return Math.max(length, Math.min(limit, 0.75 * power >= 1.05 * length ? 0.75 * power : power));
}
