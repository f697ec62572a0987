// The buttons, boxes and labels that the views share. A last argument holds further attributes for `h`.
import { h } from "./dom.js";

const ICONS = {
  Edit: "M3 13l.7-3L11 2.7 13.3 5 6 12.3zM9.5 4.2l2.3 2.3",
  Copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  Rewind: "M6 3L3 6l3 3M3 6h6.5a3.5 3.5 0 010 7H6",
  Fork: "M4.5 2.5v11M4.5 10.5c0-3.5 7-1.5 7-6M9.5 5l2-2.2 2 2.2",
  Compare: "M2.5 3.5h11v9h-11zM8 3.5v9",
};

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** A button that ignores the second click of a double click, which would act on what the first had made. */
export function button(label, title, action, { kind = "", ...more } = {}) {
  const onclick = (event) => event.detail > 1 || action(event);
  return h(`button.button${kind}`, { type: "button", title, onclick, ...more }, label);
}

/**
 * A button for what cannot be undone: the first press shows its `question`, and the second acts. Without a
 * question it acts at once. Give it a `key` that names what it acts on, so that no other thing inherits the press.
 */
export function askingButton(label, question, title, action, more) {
  function arm({ currentTarget }, armed) {
    currentTarget.dataset.armed = armed;
    currentTarget.firstChild.data = armed ? question : label;
  }
  function onpress(event) {
    const confirmed = !question || event.currentTarget.dataset.armed === "true";
    arm(event, !confirmed);
    if (confirmed) action();
  }
  const onkeydown = (event) => event.key === "Escape" && arm(event, false);
  return button(label, title, onpress, { onkeydown, onblur: (event) => arm(event, false), ...more });
}

/** A quiet button whose label gives way to its icon where room is short. */
export function toolButton(label, title, action, more) {
  const icon = h("svg", { viewBox: "0 0 16 16" }, h("path", { d: ICONS[label] }));
  return button([icon, h("span", {}, label)], title, action, { kind: ".quiet.tool", ariaLabel: label, ...more });
}

export function copyButton(title, text) {
  return toolButton("Copy", title, async ({ currentTarget: control }) => {
    const label = control.lastChild.firstChild;
    // Browsers offer the clipboard only to pages on HTTPS or on this machine.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    label.data = copied ? "Copied" : "The browser refused";
    control.dataset.told = true;
    await pause(1500);
    label.data = "Copy";
    delete control.dataset.told;
  });
}

/** A box in which Enter submits and Shift+Enter starts a line. `write` gets its text at each change. */
export function textBox(label, value, write, submit, more) {
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    return submit(event);
  }
  const oninput = ({ target }) => write(target.value);
  return h("textarea.input", { rows: 1, ariaLabel: label, placeholder: label, value, oninput, onkeydown, ...more });
}

export function filterBox(placeholder, ariaLabel, value, write) {
  const oninput = ({ target }) => write(target.value);
  return h("input.input.filter", { type: "search", placeholder, ariaLabel, value, oninput });
}

/** A drop-down list of [value, label] pairs. `pick` gets the value that the user chooses. */
export function picker(ariaLabel, choices, chosen, pick, more) {
  const index = choices.findIndex(([value]) => value === chosen);
  // Labels can repeat, so a choice goes by its index.
  const after = (select) => select.selectedIndex === index || (select.selectedIndex = index);
  const onchange = ({ target }) => pick(choices[target.selectedIndex][0]);
  return h("select.input", { ariaLabel, after, onchange, ...more }, choices.map(([, label]) => h("option", {}, label)));
}

/** Returns what `meanings` has for the key that was pressed. If it has something, nothing else gets the key. */
export function takeKey(event, meanings) {
  if (!(event.key in meanings)) return undefined;
  event.preventDefault();
  event.stopPropagation();
  return meanings[event.key];
}

/** One of a list's names. Where room is short, the start that it shares with its neighbours is what gets cut. */
export function nameLabel(rows, index, more) {
  const { name } = rows[index];
  const letters = [...name];
  const agreeing = (other) => [...other.name, null].findIndex((letter, at) => letter !== letters[at]);
  const neighbours = [rows[index - 1], rows[index + 1]].filter(Boolean);
  const common = letters.slice(0, Math.max(0, ...neighbours.map(agreeing))).join("");
  // The word in which the names part stays whole, up to a length.
  const start = common.replace(/[\p{L}\p{N}]{0,8}$/u, "");
  const shared = start.length > 8 ? start : "";
  const parts = [h("span.name.shared-start", {}, shared), h("span.name", {}, name.slice(shared.length))];
  return h("span.split-name", { title: name, ...more }, parts);
}

/** An element that lies over the part of its parent from `start` to `end`, of `whole`. */
export function band(selector, start, end, whole, more, ...children) {
  const style = `left: ${(100 * start) / whole}%; width: ${(100 * (end - start)) / whole}%`;
  return h(selector, { hidden: end <= start, style, ...more }, ...children);
}

export const figure = (value, label, title) => h("span.figure", { title }, h("b", {}, value), ` ${label}`);
export const stateBadge = (state) => h("span.state", { dataState: state }, state);
export const legendKey = (kind, label) => h("span.key", {}, h("i.swatch", { dataRole: kind }), label);
export const spacer = h("span.push");
