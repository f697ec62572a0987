// Long lists whose rows all have the height that the style sheet gives as --row.
import { h } from "./dom.js";
import { clamp } from "./format.js";

export const ROW_STEPS = { ArrowDown: 1, ArrowUp: -1, Home: -Infinity, End: Infinity };
const SPARE_ROWS = 5;
const rowPixels = (element) => parseFloat(getComputedStyle(element).getPropertyValue("--row")) || 1;

/** Scrolls just far enough to show row `index` of `total`. What else `scroller` holds is a heading above them. */
export function scrollToRow(scroller, index, total) {
  const height = rowPixels(scroller);
  const heading = scroller.scrollHeight - total * height;
  scroller.scrollTop = clamp(scroller.scrollTop, heading + (index + 1) * height - scroller.clientHeight, index * height);
}

/** A sheet as tall as all its rows, of which only about `inSight` exist. Its parent scrolls, and redraws then. */
export function rowSheet(inSight) {
  let sheet;
  const [prefix, drawn] = [`kva-${Math.random().toString(36).slice(2)}`, inSight + 2 * SPARE_ROWS];

  function range(total) {
    const top = sheet ? Math.floor(sheet.parentNode.scrollTop / rowPixels(sheet)) : 0;
    const first = clamp(top - SPARE_ROWS, 0, total - drawn);
    return [first, Math.min(total, first + drawn)];
  }

  function draw(rows, drawRow) {
    const [first, end] = range(rows.length);
    const style = `height: calc(${rows.length} * var(--row)); padding-top: calc(${first} * var(--row))`;
    const shown = rows.slice(first, end).map((row, offset) => drawRow(row, first + offset));
    return h("div.sheet", { style, after: (element) => (sheet = element) }, shown);
  }
  return {
    draw,
    reachesEnd: (total) => range(total)[1] === total,
    reveal: (index, total) => scrollToRow(sheet.parentNode, index, total),
    toTop: () => sheet?.parentNode.scrollTo(0, 0),
    /** Returns an id for aria-activedescendant that no other list on the page has. */
    id: (...place) => [prefix, ...place].join("-"),
  };
}

/** The handler of an event that needs nothing but the redraw that follows every handler. */
export const justRedraw = () => {};
