// One device: its KV use and its throughput, now and over time.
import { areaChart } from "./chart.js";
import { band, figure, stateBadge } from "./controls.js";
import { h } from "./dom.js";
import { bytes, count, duration, joined } from "./format.js";

const MIN_SAMPLES_SHOWN = 40;

function budgetUse({ kv: { device: held, cached, host, disk }, kv_budget: budget }) {
  const parked = host + disk;
  const meter = { role: "meter", ariaLabel: "KV budget in use", ariaValueNow: held, ariaValueMax: budget };
  const fills = [band("div.gauge-fill", 0, held, budget), band("div.gauge-fill.cached", held, held + cached, budget)];
  const extras = joined(" · ", cached && `${bytes(cached)} cached`, parked && `${bytes(parked)} parked`);
  return [h("div.gauge.wide", meter, fills), h("div.small", {}, `${bytes(held)} of ${bytes(budget)}\n${extras}`)];
}

export function deviceLane(device, link) {
  const current = link === "live" && device.state !== "closed";
  const history = Object.entries(device.history);
  const to = Number(history.at(-1)[0]);
  const from = to - Math.max(MIN_SAMPLES_SHOWN, history.length - 1);
  const series = (column) => history.map(([tick, sample]) => [Number(tick), sample[column]]);
  const rate = (value) => `${count(value)} tok/s`;
  const remark = `last ${count((to - from) * device.sampleSeconds)} s of activity`;
  const speed = current ? `now ${rate(device.tokens_per_second)}` : "";
  const state = stateBadge(link === "live" ? device.state : link);
  const names = [h("b.name", {}, device.name), state, h("span.muted", {}, device.engine)];
  const figures = [
    current && figure(count(device.running), "running", "Requests in the current step"),
    current && figure(count(device.queued), "queued", "Requests that wait for this device"),
    current && figure(duration(device.ttft), "to first token", "A moving average"),
    figure(count(device.generated_tokens), "generated", "Tokens, since the start"),
    figure(count(device.cached_tokens), "reused", "Prompt tokens that needed no computing, since the start"),
  ];
  return h(
    "div.lane",
    { role: "group", ariaLabel: `Device ${device.name}` },
    h("div.lane-facts", {}, h("div.row", {}, names), current && budgetUse(device)),
    areaChart("KV use", "kv-chart", series(0), { from, to, format: bytes, remark }),
    areaChart("Throughput", "rate-chart", series(1), { from, to, format: rate, remark: speed }),
    h("div.row.figures", {}, figures),
  );
}
