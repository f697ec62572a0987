// Draws the blocks of markdown.py.
import { copyButton } from "./controls.js";
import { cached, h } from "./dom.js";

const MARKDOWN_TAGS = new Set(
  "div p h1 h2 h3 h4 h5 h6 ul ol li blockquote table thead tbody tr th td em strong s code a br hr".split(" "),
);

/** Text is struck out from the source's character `cut` on. */
export const markdown = (nodes, cut) =>
  nodes.map((node) => cached(node, [cut], () => (node.tag ? markdownElement : markdownRun)(node, cut)));

/** Returns the offset in the source at which the text of `nodes` ends. */
export const sourceEnd = (nodes) =>
  nodes.reduce((end, node) => Math.max(end, node.tag ? sourceEnd(node.children) : node[1] + [...node[0]].length), 0);

function markdownElement({ tag, children, href, image, start, align, language }, cut) {
  if (tag === "pre") {
    const copy = copyButton("Copy the code", children.map(([text]) => text).join(""));
    const head = h("div.code-head", {}, h("span", {}, language), copy);
    return h("div.code", {}, head, h("pre", { tabindex: -1 }, markdown(children, cut)));
  }
  const link = /^(https?:\/\/|mailto:)/i.test(href) && { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  const attributes = { ...link, classes: { image }, start, style: align && `text-align: ${align}` };
  return h(MARKDOWN_TAGS.has(tag) ? tag : "span", attributes, markdown(children, cut));
}

function markdownRun([text, offset, style], cut) {
  // Offsets count code points, as Python does.
  const kept = cut >= offset + text.length ? text : [...text].slice(0, Math.max(0, cut - offset)).join("");
  const dropped = kept !== text && h("span.dropped", {}, text.slice(kept.length));
  return h(style ? `span.${style}-code` : "span", {}, kept, dropped);
}
