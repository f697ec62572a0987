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

  function update({ device, samples, seconds, link }) {
    const now = link === "live" ? device.now : null;
    el.ariaLabel = `Device ${device.name}`;
    setText(name, device.name);
    setText(engine, device.engine);
    showState(state, link === "live" ? device.state : link);
    gauge.hidden = use.hidden = !now;
    if (now) {
      stretch(held, 0, now.held, device.budget);
      stretch(cached, now.held, now.held + now.cached, device.budget);
      Object.assign(gauge, { ariaValueNow: now.held, ariaValueMax: device.budget });
      const extras = ["cached", "parked"].filter((key) => now[key]).map((key) => `${bytes(now[key])} ${key}`);
      setText(use, `${bytes(now.held)} of ${bytes(device.budget)}\n${extras.join(" · ")}`);
    }
    const values = { ...device, ...now };
    for (const [key, each] of Object.entries(figures)) {
      each.el.hidden = !(key in values);
      if (key in values) each.set((key === "ttft" ? duration : count)(values[key]));
    }

    const history = Object.entries(device.history);
    const to = Number(history.at(-1)[0]);
    const from = to - Math.max(MIN_SAMPLES_SHOWN, history.length - 1);
    const series = (column) => history.map(([tick, sample]) => [Number(tick), sample[column]]);
    const rate = (value) => `${count(value)} tok/s`;
    const remark = `last ${count(((to - from) * seconds) / samples)} s of activity`;
    memory.update(series(0), { from, to, format: bytes, remark });
    speed.update(series(1), { from, to, format: rate, remark: now ? `now ${rate(now.rate)}` : "" });
  }
  return { el, update };
}
