// A small area chart. The drawing stretches to fit; its labels and marks are HTML, so they do not.
import { h } from "./dom.js";

/** Hides each mark's label that would cover the peak's label or a later mark's. */
function hideCoveringLabels(plot) {
  const labels = [...plot.querySelectorAll(".kva-mark-label")].reverse();
  for (const label of labels) label.hidden = false;
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const taken = [plot.querySelector(".kva-chart-top").getBoundingClientRect()];
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  boxes.forEach((box, index) => {
    labels[index].hidden = taken.some((other) => overlap(box, other));
    if (!labels[index].hidden) taken.push(box);
  });
}

/** `points` are [x, y] or [x, y, label]. The x axis runs `from` and `to`, and `format` spells a y. */
export function areaChart(title, kind, points, { from, to, format, remark }) {
  const peak = Math.max(0, ...points.map(([, y]) => y));
  const placed = points.map(([x, y, label]) => [(100 * (x - from)) / (to - from), 100 - (78 * y) / (peak || 1), label]);
  const trace = placed.map(([x, y]) => `${x.toFixed(2)},${y.toFixed(2)}`).join("L");
  const paths = [h("path.area", { d: `M${placed[0][0]},100L${trace}V100Z` }), h("path.line", { d: `M${trace}` })];
  const mark = ([x, y, label]) => {
    const attributes = { title: label, dataSide: x < 25 ? "right" : "left", style: `left: ${x}%; top: ${y}%` };
    return h("span.mark", attributes, h("span.mark-label", {}, label));
  };
  const ariaLabel = `${title}: last ${format(points.at(-1)[1])}, peak ${format(peak)}. ${remark}`;
  const plot = h(
    "div.plot",
    { role: "img", ariaLabel, after: hideCoveringLabels },
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, paths),
    h("span.chart-top", {}, `peak ${format(peak)}`),
    placed.filter(([, , label]) => label).map(mark),
  );
  return h(`div.chart.${kind}`, {}, h("div.caption", {}, h("span", {}, title), h("span.muted", {}, remark)), plot);
}
