// Draws the blocks of markdown.py. Elements are changed in place, so a selection outlasts a streaming reply.
import { copyButton, h, setText } from "./dom.js";

const MARKDOWN_TAGS = new Set(
  "div p h1 h2 h3 h4 h5 h6 ul ol li blockquote table thead tbody tr th td em strong s code a br hr".split(" "),
);
const drawnFrom = new WeakMap();

/** Fills `parent` with `nodes`. Text is struck out from the source's character `cut` on. */
export function drawMarkdown(parent, nodes, cut = Infinity) {
  while (parent.children.length > nodes.length) parent.lastChild.remove();
  nodes.forEach((node, index) => {
    let el = parent.children[index];
    const was = el && drawnFrom.get(el);
    if (was?.node === node && was.cut === cut) return;
    if (!was || was.node.tag !== node.tag) {
      const made = blankFor(node);
      if (el) el.replaceWith(made);
      else parent.append(made);
      el = made;
    }
    drawnFrom.set(el, { node, cut });
    if (node.tag) fillElement(el, node, cut);
    else fillRun(el, node, cut);
  });
}

function blankFor({ tag }) {
  if (tag !== "pre") return h(MARKDOWN_TAGS.has(tag) ? tag : "span");
  const source = h("pre", { tabindex: -1 });
  const head = h("div.code-head", {}, h("span"), copyButton("Copy the code", () => source.textContent));
  return h("div.code", {}, head, source);
}

function fillElement(el, { tag, children, href, image, start, align, language }, cut) {
  if (tag === "pre") {
    setText(el.firstChild.firstChild, language);
    el = el.lastChild;
  } else if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(href)) {
    Object.assign(el, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
    el.classList.toggle("kva-image", Boolean(image));
  } else if (tag === "ol") el.start = start ?? 1;
  else if (tag === "th" || tag === "td") el.style.textAlign = align ?? "";
  drawMarkdown(el, children, cut);
}

function fillRun(el, [text, offset, style], cut) {
  el.className = style ? `kva-${style}-code` : "";
  // Offsets count code points, as Python does.
  const kept = cut >= offset + text.length ? text : [...text].slice(0, Math.max(0, cut - offset)).join("");
  if (kept !== text) el.replaceChildren(kept, h("span.dropped", {}, text.slice(kept.length)));
  else if (el.childNodes.length !== 1 || !text.startsWith(el.textContent)) el.replaceChildren(text);
  else el.firstChild.appendData(text.slice(el.textContent.length));
}
