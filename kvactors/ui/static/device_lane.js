// One device: its KV use and its throughput, now and over time.
import { areaChart } from "./chart.js";
import { band, figure, stateBadge } from "./controls.js";
import { h } from "./dom.js";
import { bytes, count, duration, joined } from "./format.js";

const MIN_SAMPLES_SHOWN = 40;

function budgetUse({ held, cached, parked }, budget) {
  const meter = { role: "meter", ariaLabel: "KV budget in use", ariaValueNow: held, ariaValueMax: budget };
  const fills = [band("div.gauge-fill", 0, held, budget), band("div.gauge-fill.cached", held, held + cached, budget)];
  const extras = joined(" · ", cached && `${bytes(cached)} cached`, parked && `${bytes(parked)} parked`);
  return [h("div.gauge.wide", meter, fills), h("div.small", {}, `${bytes(held)} of ${bytes(budget)}\n${extras}`)];
}

export function deviceLane(device, { sampleSeconds, link }) {
  const now = link === "live" && device.now;
  const history = Object.entries(device.history);
  const to = Number(history.at(-1)[0]);
  const from = to - Math.max(MIN_SAMPLES_SHOWN, history.length - 1);
  const series = (column) => history.map(([tick, sample]) => [Number(tick), sample[column]]);
  const rate = (value) => `${count(value)} tok/s`;
  const remark = `last ${count((to - from) * sampleSeconds)} s of activity`;
  const names = [h("b.name", {}, device.name), stateBadge(link === "live" ? device.state : link), h("span.muted", {}, device.engine)];
  const figures = [
    now && figure(count(now.running), "running", "Requests in the current step"),
    now && figure(count(now.queued), "queued", "Requests that wait for this device"),
    now && figure(duration(now.ttft), "to first token", "A moving average"),
    figure(count(device.generated), "generated", "Tokens, since the start"),
    figure(count(device.reused), "reused", "Prompt tokens that needed no computing, since the start"),
  ];
  return h(
    "div.lane",
    { role: "group", ariaLabel: `Device ${device.name}` },
    h("div.lane-facts", {}, h("div.row", {}, names), now && budgetUse(now, device.budget)),
    areaChart("KV use", "kv-chart", series(0), { from, to, format: bytes, remark }),
    areaChart("Throughput", "rate-chart", series(1), { from, to, format: rate, remark: now ? `now ${rate(now.rate)}` : "" }),
    h("div.row.figures", {}, figures),
  );
}
