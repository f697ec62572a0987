// A small area chart. The drawing stretches to fit; its labels and marks are HTML, so they do not.
import { h, repeat, setText } from "./dom.js";

const LABEL_HEIGHT = 14;
const LABEL_CHARACTER_WIDTH = 7;

/** Gives each mark's label a side, the latest first. A label that would cover another gets no side, and is hidden. */
function placeLabels(marks, width, height, peakLabel) {
  const taken = [[0, 8 + LABEL_CHARACTER_WIDTH * peakLabel.length, 0]];
  const placed = marks.map((mark) => ({ ...mark }));
  for (const mark of placed.toReversed()) {
    const [x, top] = [(mark.x * width) / 100, (mark.y * height) / 100 - LABEL_HEIGHT - 2];
    const size = 6 + LABEL_CHARACTER_WIDTH * mark.label.length;
    const [side, left] = x < size ? ["right", x] : ["left", x - size];
    if (taken.some(([from, to, y]) => left < to && left + size > from && Math.abs(y - top) < LABEL_HEIGHT)) continue;
    taken.push([left, left + size, top]);
    mark.side = side;
  }
  return placed;
}

export function areaChart(title, kind) {
  const [area, line] = [h("path.area"), h("path.line")];
  const [marks, top, note] = [h("div"), h("span.chart-top"), h("span.muted")];
  const drawing = h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, area, line);
  const plot = h("div.plot", { role: "img" }, drawing, top, marks);
  const el = h(`div.chart.${kind}`, {}, h("div.caption", {}, h("span", {}, title), note), plot);
  let [size, marked] = [null, []];
  const showMarks = repeat(marks, () => {
    const text = h("span.mark-label");
    const mark = h("span.mark", {}, text);
    const update = ({ x, y, label, side }) => {
      Object.assign(mark.style, { left: `${x}%`, top: `${y}%` });
      mark.dataset.side = side;
      text.hidden = !side;
      setText(text, (mark.title = label));
    };
    return { el: mark, update };
  });

  const drawMarks = () => size && showMarks(placeLabels(marked, size.width, size.height, top.textContent));
  new ResizeObserver(([entry]) => {
    size = entry.contentRect;
    drawMarks();
  }).observe(plot);

  /** `points` are [x, y] or [x, y, label]. */
  function update(points, { from, to, format, remark = "" }) {
    const peak = Math.max(0, ...points.map((point) => point[1]));
    const placed = points.map(([x, y, label]) => ({
      x: (100 * (x - from)) / (to - from),
      y: 100 - (78 * y) / (peak || 1),
      label,
    }));
    const trace = placed.map(({ x, y }) => `${x.toFixed(2)},${y.toFixed(2)}`).join("L");
    line.setAttribute("d", trace && `M${trace}`);
    area.setAttribute("d", trace && `M${placed[0].x},100L${trace}V100Z`);
    setText(top, `peak ${format(peak)}`);
    marked = placed.filter((point) => point.label);
    drawMarks();
    setText(note, remark);
    plot.ariaLabel = `${title}: last ${format(points.at(-1)?.[1] ?? 0)}, peak ${format(peak)}. ${remark}`;
  }
  return { el, update };
}
