// A small area chart. The drawing stretches to fit; its labels and marks are HTML, so they do not.
import { h, repeat, setText } from "./dom.js";

export function areaChart(title, kind) {
  const [area, line] = [h("path.area"), h("path.line")];
  const [marks, top, note] = [h("div"), h("span.chart-top"), h("span.muted")];
  const drawing = h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, area, line);
  const plot = h("div.plot", { role: "img" }, drawing, top, marks);
  const el = h(`div.chart.${kind}`, {}, h("div.caption", {}, h("span", {}, title), note), plot);
  const showMarks = repeat(marks, () => {
    const mark = h("span.mark");
    const update = ({ x, y, label }) => {
      Object.assign(mark.style, { left: `${x}%`, top: `${y}%` });
      mark.dataset.side = x < 10 ? "right" : "left";
      mark.dataset.label = label;
    };
    return { el: mark, update };
  });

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
    showMarks(placed.filter((point) => point.label));
    setText(top, `peak ${format(peak)}`);
    setText(note, remark);
    plot.ariaLabel = `${title}: now ${format(points.at(-1)?.[1] ?? 0)}, peak ${format(peak)}. ${remark}`;
  }
  return { el, update };
}
