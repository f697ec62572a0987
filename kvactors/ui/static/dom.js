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

/** A button that ignores the second click of a double click, which would act on what the first had made. */
export const button = (label, title, action, kind = "") =>
  h(`button.button${kind}`, { type: "button", title, onclick: (event) => event.detail > 1 || action() }, label);

/**
 * A button for an action that cannot be undone: the first press shows its `question`, and the second acts.
 * While `question` is null it acts at once. `disarm()` withdraws the question.
 */
export function askingButton(label, question, title, action, kind = "") {
  const arm = (armed) => setText(el, (el.dataset.armed = armed) ? el.question : label);
  const onpress = () => {
    const confirmed = el.dataset.armed === "true" || el.question === null;
    arm(!confirmed);
    if (confirmed) action();
  };
  const el = Object.assign(button(label, title, onpress, kind), { question, disarm: () => arm(false) });
  el.addEventListener("blur", el.disarm);
  el.addEventListener("keydown", (event) => event.key === "Escape" && arm(false));
  return el;
}

const ICONS = {
  Edit: "M3 13l.7-3L11 2.7 13.3 5 6 12.3zM9.5 4.2l2.3 2.3",
  Copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  Rewind: "M6 3L3 6l3 3M3 6h6.5a3.5 3.5 0 010 7H6",
  Fork: "M4.5 2.5v11M4.5 10.5c0-3.5 7-1.5 7-6M9.5 5l2-2.2 2 2.2",
  Compare: "M2.5 3.5h11v9h-11zM8 3.5v9",
};

/** A quiet button whose label gives way to its icon where room is short. */
export function toolButton(label, title, action) {
  const el = button(h("svg", { viewBox: "0 0 16 16" }, h("path", { d: ICONS[label] })), title, action, ".quiet.tool");
  el.append(h("span", {}, (el.ariaLabel = label)));
  return el;
}

export function copyButton(title, getText) {
  const el = toolButton("Copy", title, async () => {
    const copied = await navigator.clipboard?.writeText(getText()).then(() => true, () => false);
    // Browsers offer the clipboard only to pages on HTTPS or on this machine.
    setText(el.lastChild, copied ? "Copied" : "The browser refused");
    el.dataset.told = true;
    setTimeout(() => {
      setText(el.lastChild, "Copy");
      delete el.dataset.told;
    }, 1500);
  });
  return el;
}

/** A box in which Enter submits and Shift+Enter starts a line. */
export function textBox(label, submit) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  return h("textarea.input", { rows: 1, "aria-label": label, placeholder: label, onkeydown });
}

/** A drop-down list. Its `update` takes [value, label] pairs, and `pick` gets the value that the user chooses. */
export function picker(label, pick) {
  let values;
  const el = h("select.input", { "aria-label": label, onchange: () => pick(values[el.selectedIndex]) });
  const show = repeat(el, () => {
    const option = h("option");
    return { el: option, update: ([, text]) => setText(option, text) };
  });
  function update(choices, chosen, enabled = true) {
    values = choices.map(([value]) => value);
    show(choices);
    if (el.selectedIndex !== values.indexOf(chosen)) el.selectedIndex = values.indexOf(chosen);
    el.disabled = !enabled;
  }
  return { el, update };
}

/** A name in a list. Where room is short, the start that it shares with its neighbours is what gets cut. */
export function nameLabel() {
  const [shared, own] = [h("span.name.shared-start"), h("span.name")];
  const el = h("span.split-name", {}, shared, own);
  function set(name, neighbours) {
    const letters = [...name];
    const agreeing = (other) => [...other, null].findIndex((letter, at) => letter !== letters[at]);
    const start = letters.slice(0, Math.max(0, ...neighbours.filter(Boolean).map(agreeing))).join("");
    // The word in which the names part stays whole, up to a length.
    const cut = start.replace(/[\p{L}\p{N}]{0,8}$/u, "");
    setText(shared, cut.length > 8 ? cut : "");
    setText(own, name.slice(shared.textContent.length));
    el.title = name;
  }
  return { el, set };
}

/** Returns `text` without case or accents, as _base/search.py does for stored conversations. */
export const folded = (text) =>
  text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toUpperCase().toLowerCase().replaceAll("ς", "σ");
export const filterWords = (text) => folded(text).match(/\S+/g) ?? [];

/** Sets an element's text. Equal text is left alone, so that a selection in it survives and is not read out again. */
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

/** Returns a round length above `length`, so that a scale changes seldom. */
export function roomFor(length, limit) {
  const power = 2 ** Math.ceil(Math.log2(Math.max(64, 1.05 * length)));
  return Math.max(length, Math.min(limit, 0.75 * power >= 1.05 * length ? 0.75 * power : power));
}
