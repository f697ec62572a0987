// One device: its KV use and its throughput, now and over time.
import { areaChart } from "./chart.js";
import { bytes, count, duration, figure, h, setText, showState, stretch } from "./dom.js";

const MIN_SAMPLES_SHOWN = 40;

export function deviceLane() {
  const [name, engine, state] = [h("b.name"), h("span.muted"), h("span.state")];
  const [held, cached, use] = [h("div.gauge-fill"), h("div.gauge-fill.cached"), h("div.small")];
  const gauge = h("div.gauge.wide", { role: "meter", "aria-label": "KV budget in use" }, held, cached);
  const figures = {
    running: figure("running", "Requests in the current step"),
    queued: figure("queued", "Requests that wait for this device"),
    ttft: figure("to first token", "A moving average"),
    generated: figure("generated", "Tokens, since the start"),
    reused: figure("reused", "Prompt tokens that needed no computing, since the start"),
  };
  const [memory, speed] = [areaChart("KV use", "kv-chart"), areaChart("Throughput", "rate-chart")];
  const el = h(
    "div.lane",
    { role: "group" },
    h("div.lane-facts", {}, h("div.row", {}, name, state, engine), gauge, use),
    memory.el,
    speed.el,
    h("div.row.figures", {}, ...Object.values(figures).map((each) => each.el)),
  );

  function update({ device, samples, seconds }) {
    el.ariaLabel = `Device ${device.name}`;
    setText(name, device.name);
    setText(engine, device.engine);
    showState(state, device.state);
    stretch(held, 0, device.held, device.budget);
    stretch(cached, device.held, device.held + device.cached, device.budget);
    Object.assign(gauge, { ariaValueNow: device.held, ariaValueMax: device.budget });
    const extras = ["cached", "parked"].filter((key) => device[key]).map((key) => `${bytes(device[key])} ${key}`);
    setText(use, `${bytes(device.held)} of ${bytes(device.budget)}\n${extras.join(" · ")}`);
    for (const [key, each] of Object.entries(figures)) each.set((key === "ttft" ? duration : count)(device[key]));

    const history = Object.entries(device.history);
    const to = Number(history.at(-1)[0]);
    const from = to - Math.max(MIN_SAMPLES_SHOWN, history.length - 1);
    const series = (column) => history.map(([tick, sample]) => [Number(tick), sample[column]]);
    const rate = (value) => `${count(value)} tok/s`;
    const remark = `last ${count(((to - from) * seconds) / samples)} s of activity`;
    memory.update(series(0), { from, to, format: bytes, remark });
    speed.update(series(1), { from, to, format: rate, remark: `now ${rate(device.rate)}` });
  }
  return { el, update };
}
