// The KV bar: a segment for each message, and a slider that previews and makes rewinds.
import { button, clamp, count, h, percent, plural, repeat, roomFor, setText, stretch } from "./dom.js";

const SNAP_PIXELS = 5;
const SCALE_LABEL_PIXELS = 48;
const BAR_HINT = "Click or drag to rewind. Shift-click to fork.";

function barSegment() {
  const el = h("div.segment");
  const update = ({ role, start, end, scale }) => {
    el.dataset.role = role;
    stretch(el, start, end, scale);
  };
  return { el, update };
}

function legendKey() {
  const [swatch, label] = [h("i.swatch"), h("span")];
  const update = ([kind, text]) => {
    swatch.dataset.role = kind;
    setText(label, text);
  };
  return { el: h("span.key", {}, swatch, label), update };
}

/** `preview(position)` tells the pane how many tokens a rewind would keep, or null. */
export function kvBar(act, preview) {
  let chat, scale, at, dragging;
  const [segments, legend, hint] = [h("div"), h("div.legend"), h("span.hint")];
  const [missing, shared, parked] = [h("div.missing"), h("div.shared"), h("div.parked")];
  const [doomed, thumb, end] = [h("div.doomed"), h("div.thumb"), h("span.bar-end")];
  const [length, limit, used] = [h("b.length"), h("span.muted"), h("div.gauge-fill")];
  const [showSegments, showLegend] = [repeat(segments, barSegment), repeat(legend, legendKey)];
  const undo = button("Undo", "Undo the last rewind", () => act("undo"));
  const fork = button("Fork", "Fork the whole conversation", () => act("fork", { to: chat.tokens.length }));
  const slider = h("input.slider", {
    type: "range",
    min: 0,
    "aria-label": "Rewind point. Enter rewinds, Shift+Enter forks, Page Up and Page Down step by message.",
    oninput: () => preview(slider.valueAsNumber),
    onblur: () => dragging || preview(null),
    onkeydown,
  });
  const track = h("div.track", {}, end, segments, missing, shared, parked, doomed);
  const bar = h("div.bar", { onpointerdown, onpointermove, onpointerup }, slider, track, thumb);
  for (const name of ["pointerleave", "pointercancel"]) bar.addEventListener(name, abandon);
  const gauge = h("div.gauge", { role: "meter", "aria-label": "Context in use", "aria-valuemin": 0 }, used);
  const title = h("span", {}, "KV cache ", length, limit, h("span.muted.unit", {}, " tokens"));
  const el = h(
    "div.kv",
    {},
    h("div.row", {}, title, gauge, h("span.push"), undo, fork),
    bar,
    h("div.row.small", {}, legend, h("span.push"), hint),
  );

  const boundaries = () => [...chat.messages.map((message) => message.start), chat.tokens.length];

  function positionOf(event) {
    const box = track.getBoundingClientRect();
    const exact = clamp(((event.clientX - box.left) / box.width) * scale, 0, chat.tokens.length);
    const nearest = boundaries().reduce((a, b) => (Math.abs(b - exact) < Math.abs(a - exact) ? b : a));
    return (Math.abs(nearest - exact) * box.width) / scale <= SNAP_PIXELS ? nearest : Math.round(exact);
  }

  function commit(to, forking) {
    if (forking) act("fork", { to });
    else if (to < chat.tokens.length) act("rewind", { to });
    preview(null);
  }

  function abandon() {
    dragging = false;
    preview(null);
  }

  function onpointerdown(event) {
    if (event.button !== 0 || slider.disabled) return;
    event.preventDefault();
    dragging = true;
    bar.setPointerCapture(event.pointerId);
    slider.focus({ preventScroll: true });
    onpointermove(event);
  }

  function onpointermove(event) {
    if (!slider.disabled) preview(positionOf(event));
  }

  function onpointerup(event) {
    if (dragging) commit(positionOf(event), event.shiftKey);
    dragging = false;
  }

  function onkeydown(event) {
    const now = slider.valueAsNumber;
    if (event.key === "Enter") commit(now, event.shiftKey);
    else if (event.key === "Escape") abandon();
    else if (event.key === "PageDown") preview(boundaries().findLast((edge) => edge < now) ?? 0);
    else if (event.key === "PageUp") preview(boundaries().find((edge) => edge > now) ?? now);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  function describe(total) {
    if (at === null) return BAR_HINT;
    if (at === total) return `Keeps all ${plural(total, "token")}.`;
    const whole = chat.messages.filter((message) => message.start >= at).length;
    return `Rewind to ${count(at)}: drops ${plural(total - at, "token")}${whole ? `, ${plural(whole, "whole message")}` : ""}.`;
  }

  function update(picture, position) {
    [chat, at] = [picture, position];
    const total = chat.tokens.length;
    // The scale holds still across a rewind, so that the bar is seen to shrink.
    const fitted = roomFor(total, chat.limit);
    const holds = scale >= fitted && (chat.canUndo || scale <= 4 * fitted);
    if (!dragging && !holds) scale = fitted;
    showSegments(chat.messages.map((message) => ({ ...message, scale })));
    stretch(missing, chat.kv, total, scale);
    stretch(shared, 0, chat.shared, scale);
    stretch(parked, chat.kv - chat.parked, chat.kv, scale);
    stretch(doomed, at ?? total, total, scale);
    thumb.style.left = `${(100 * Math.min(at ?? total, scale)) / scale}%`;
    setText(end, count(scale));
    end.hidden = (1 - total / scale) * track.clientWidth < SCALE_LABEL_PIXELS;
    setText(length, count(chat.kv));
    setText(limit, ` / ${count(chat.limit)}`);
    stretch(used, 0, total, chat.limit);
    Object.assign(gauge, { ariaValueNow: total, ariaValueMax: chat.limit });
    gauge.title = `${percent(total / chat.limit)} of the context`;
    gauge.dataset.full = total > 0.9 * chat.limit;

    const marks = [
      ["shared", chat.shared, "shared"],
      ["parked", chat.parked, "parked"],
      ["missing", total - chat.kv, "not yet computed"],
    ];
    showLegend([
      ...[...new Set(chat.messages.map((message) => message.role))].map((role) => [role, role]),
      ...marks.filter((mark) => mark[1] > 0).map(([kind, size, label]) => [kind, `${count(size)} ${label}`]),
    ]);
    const closed = chat.state === "closed";
    setText(hint, closed || !total ? "" : describe(total));
    hint.dataset.active = at !== null && at < total;
    Object.assign(slider, { max: total, value: at ?? total, disabled: closed || !total });
    slider.ariaValueText = at === null ? `Keeps all ${plural(total, "token")}.` : describe(total);
    undo.disabled = closed || chat.busy || !chat.canUndo;
    fork.disabled = closed;
  }
  return { el, update };
}
