// The KV bar: a segment for each message, and a slider that previews and makes rewinds.
import { button, clamp, count, h, percent, plural, repeat, roomFor, setText, stretch } from "./dom.js";

const SNAP_PIXELS = 5;
const SCALE_LABEL_PIXELS = 48;
const DOUBLE_CLICK_MS = 300;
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

/** Moves a cut that would leave an empty message, or part of a summary, to that message's start. */
export function snapped(chat, position) {
  const inHeader = ({ role, span }) => span && span[0] < position && position <= (role === "summary" ? span[2] - 1 : span[1]);
  return chat.messages.find((message) => message.role !== "raw" && inHeader(message))?.span[0] ?? position;
}

/** `preview(position)` tells the pane how many tokens a rewind would keep, or null. */
export function kvBar(act, preview) {
  let chat, spans, scale, at, dragging;
  let [clickedAt, pointer] = [-Infinity, null];
  const [segments, legend, hint] = [h("div"), h("div.legend"), h("span.hint")];
  const [missing, shared, parked] = [h("div.missing"), h("div.shared"), h("div.parked")];
  const [doomed, thumb, end] = [h("div.doomed"), h("div.thumb"), h("span.bar-end")];
  const [length, limit, used] = [h("b.length"), h("span.muted"), h("div.gauge-fill")];
  const [showSegments, showLegend] = [repeat(segments, barSegment), repeat(legend, legendKey)];
  const undo = button("Undo", "Undo the last rewind", () => act("undo"));
  const fork = button("Fork", "Fork the whole conversation", () => act("fork", { to: chat.tokens.length }));
  const compact = button("Compact", "Replace all but the last two turns with a summary that the model writes", () => act("compact"));
  const slider = h("input.slider", {
    type: "range",
    min: 0,
    "aria-label": "Rewind point. Enter rewinds, Shift+Enter forks, Page Up and Page Down step by message.",
    oninput,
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
    h("div.row", {}, title, gauge, h("span.push"), h("span.row", {}, compact, undo, fork)),
    bar,
    h("div.row.small", {}, legend, h("span.push"), hint),
  );

  const boundaries = () => [...spans.map((span) => span.start), chat.tokens.length];

  function positionOf(clientX) {
    const box = track.getBoundingClientRect();
    const exact = clamp(((clientX - box.left) / box.width) * scale, 0, chat.tokens.length);
    const nearest = boundaries().reduce((a, b) => (Math.abs(b - exact) < Math.abs(a - exact) ? b : a));
    return (Math.abs(nearest - exact) * box.width) / scale <= SNAP_PIXELS ? nearest : snapped(chat, Math.round(exact));
  }

  /** Previews the slider's value. A step to the right leaps over a header, or it would snap back for ever. */
  function oninput() {
    pointer = null;
    let to = slider.valueAsNumber;
    while (to > (at ?? to) && to < chat.tokens.length && snapped(chat, to) !== to) to++;
    preview(to);
  }

  function commit(to, forking) {
    if (forking) act("fork", { to });
    else if (to < chat.tokens.length) act("rewind", { to });
    pointer = null;
    preview(null);
  }

  function abandon() {
    [dragging, pointer] = [false, null];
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
    if (!slider.disabled) preview(positionOf((pointer = event.clientX)));
  }

  /** Keeps the preview under a pointer at rest while the conversation grows, so that a click does what is shown. */
  function followPointer() {
    if (pointer !== null && !slider.disabled && positionOf(pointer) !== at) preview(positionOf(pointer));
  }

  function onpointerup(event) {
    if (dragging && at !== null && performance.now() - clickedAt > DOUBLE_CLICK_MS) commit(at, event.shiftKey);
    [dragging, clickedAt] = [false, performance.now()];
  }

  function onkeydown(event) {
    if (event.key !== "Shift") pointer = null;
    const now = slider.valueAsNumber;
    if (event.key === "Enter" && !event.repeat) commit(now, event.shiftKey);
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
    const whole = spans.filter((span) => span.start >= at).length;
    return `Rewind to ${count(at)}: drops ${plural(total - at, "token")}${whole ? `, ${plural(whole, "whole message")}` : ""}.`;
  }

  function update(picture, position) {
    [chat, at] = [picture, position];
    spans = chat.messages.filter(({ span }) => span).map(({ role, span }) => ({ role, start: span[0], end: span[2] }));
    const total = chat.tokens.length;
    // The scale holds still across a rewind, so that the bar is seen to shrink, and under the pointer.
    const fitted = roomFor(total, chat.limit);
    const holds = scale >= fitted && (chat.canUndo || scale <= 4 * fitted);
    if (pointer === null && !holds) scale = fitted;
    showSegments(spans.map((span) => ({ ...span, scale })));
    stretch(missing, chat.kv, total, scale);
    stretch(shared, 0, chat.shared, scale);
    stretch(parked, chat.kv - chat.parked, chat.kv, scale);
    stretch(doomed, at ?? total, total, scale);
    thumb.style.left = `${(100 * Math.min(at ?? total, scale)) / scale}%`;
    setText(end, count(scale));
    // The track has no width while JupyterLab changes theme.
    if (track.clientWidth) end.hidden = (1 - total / scale) * track.clientWidth < SCALE_LABEL_PIXELS;
    setText(length, count(chat.kv));
    setText(limit, ` / ${count(chat.limit)}`);
    stretch(used, 0, total, chat.limit);
    Object.assign(gauge, { ariaValueNow: total, ariaValueMax: chat.limit });
    gauge.title = `${percent(total / chat.limit)} of the context`;
    gauge.dataset.full = total > 0.9 * chat.limit;

    const marks = [
      ["shared", chat.shared, "shared"],
      ["parked", chat.parked, "parked"],
      ["missing", total - chat.kv, chat.state === "closed" ? "freed" : "not yet computed"],
    ];
    showLegend([
      ...[...new Set(spans.map((span) => span.role))].map((role) => [role, role]),
      ...marks.filter((mark) => mark[1] > 0).map(([kind, size, label]) => [kind, `${count(size)} ${label}`]),
    ]);
    const closed = !chat.usable;
    setText(hint, closed || !total ? "" : describe(total));
    hint.dataset.active = at !== null && at < total;
    Object.assign(slider, { max: total, value: at ?? total, disabled: closed || !total });
    slider.ariaValueText = at === null ? `Keeps all ${plural(total, "token")}.` : describe(total);
    undo.disabled = closed || chat.busy || !(chat.canUndo || chat.compacted);
    undo.title = chat.compacted ? "Undo the compaction" : "Undo the last rewind";
    fork.disabled = closed;
    const compacting = chat.jobs.some((job) => job.do === "compact");
    compact.disabled = closed || compacting || !chat.canCompact;
    setText(compact, compacting ? "Compacting…" : "Compact");
  }
  return { el, update, followPointer };
}
