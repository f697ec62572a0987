// A view is a function that describes its elements with `h`. `mount` changes only what differs from the last
// description, so the focus, a selection and a scroll position outlast a redraw.
// Text enters the page only as text nodes and attribute values.

const [SVG, SVG_TAGS] = ["http://www.w3.org/2000/svg", new Set(["svg", "path"])];

/**
 * Describes an element, as in h("button.primary", { disabled, ariaLabel, onclick }, "Send").
 *
 * Class names get the prefix "kva-", and `classes` has those that come and go. An element is used again if its
 * selector, `key` and place among its siblings stay, so a falsy child keeps a place, and a list goes last.
 * `after(element, isNew)` is called once the whole page is drawn, to measure, scroll or focus.
 */
export function h(selector, { classes = {}, key, after, ...attributes } = {}, ...children) {
  const [tag, ...names] = selector.split(".");
  names.push(...Object.keys(classes).filter((name) => classes[name]));
  attributes.class = names.map((name) => `kva-${name}`).join(" ") || null;
  return { selector, key, tag, after, attributes, children: children.flat().map((child) => child || "") };
}

const lastMade = new WeakMap();

/** Returns what `make` last gave for the object `source`, while `inputs` stay the same. `mount` then skips it. */
export function cached(source, inputs, make) {
  const fresh = lastMade.get(source)?.inputs.every((input, index) => input === inputs[index]);
  if (!fresh) lastMade.set(source, { inputs, made: make() });
  return lastMade.get(source).made;
}

/** In an event's handler, calls a function once the redraw that follows the handler is done. */
export const afterRedraw = (action) => queueMicrotask(action);

/**
 * Returns a function that fills `root` with the elements described. `redraw` is called after each event that has
 * a handler, and again when an async handler ends, so a handler only has to change its view's variables.
 */
export function mount(root, redraw) {
  const [slots, effects] = [[], []];

  /** A slot pairs a node of the page with the description that it last had. */
  function emptySlot({ tag }) {
    if (!tag) return { node: document.createTextNode(""), shown: "" };
    const node = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
    function handleEvent(event) {
      queueMicrotask(redraw);
      const result = this.shown.attributes[`on${event.type}`]?.(event);
      if (result instanceof Promise) result.then(redraw);
    }
    return { node, shown: null, children: [], handleEvent };
  }

  function fill(parent, slots, wanted) {
    for (const { node } of slots.splice(wanted.length)) node.remove();
    wanted.forEach((description, index) => {
      const old = slots[index];
      if (old?.shown === description) return;
      if (!old || old.shown.selector !== description.selector || old.shown.key !== description.key) {
        slots[index] = emptySlot(description);
        parent.insertBefore(slots[index].node, old?.node ?? null);
        old?.node.remove();
      }
      (description.tag ? updateElement : updateText)(slots[index], description);
      slots[index].shown = description;
    });
  }

  function updateElement(slot, { attributes, children, after }) {
    const { node, shown } = slot;
    for (const name in { ...shown?.attributes, ...attributes }) {
      if (name.startsWith("on")) node.addEventListener(name.slice(2), slot);
      else if (name !== "value" && attributes[name] !== shown?.attributes[name]) setAttribute(node, name, attributes[name]);
    }
    fill(node, slot.children, children);
    // Setting a value moves the caret and clears the undo history.
    if ("value" in attributes && node.value !== `${attributes.value}`) node.value = attributes.value;
    if (after) effects.push(() => after(node, !shown));
  }

  return (...wanted) => {
    keepingFocus(root, () => fill(root, slots, h("div", {}, ...wanted).children));
    for (const effect of effects.splice(0)) effect();
  };
}

/** Text that has grown is appended to, which keeps a selection in it. */
function updateText({ node, shown }, text) {
  if (text.startsWith(shown)) node.appendData(text.slice(shown.length));
  else node.data = text;
}

/** `ariaLabel` stands for aria-label, and `dataRole` for data-role. Only those kinds spell out a false value. */
function setAttribute(element, name, value) {
  const spelled = name.replace(/^(aria|data)(.+)/, (_, kind, rest) => `${kind}-${rest.toLowerCase()}`);
  if (value == null || (value === false && spelled === name)) element.removeAttribute(spelled);
  else if (name === "style") element.style.cssText = value; // A host's security policy may forbid the attribute.
  else element.setAttribute(spelled, value);
}

/** If `change` disables or removes the focused control, the nearest [data-home] gets the focus. */
function keepingFocus(root, change) {
  const focused = root.getRootNode().activeElement;
  const sections = root.contains(focused) ? [focused.closest("section") ?? root, root] : [];
  change();
  const usable = (control) => control.isConnected && !control.disabled;
  if (!sections.length || usable(focused)) return;
  const homes = sections.flatMap((section) => [...section.querySelectorAll("[data-home]")]);
  (homes.find(usable) ?? root).focus({ preventScroll: true });
}
