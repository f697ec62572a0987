// Dashboard's entry point: the device lanes, the actor table, and the selected actor.
import { actorTable } from "./actor_table.js";
import { chatPane } from "./chat_pane.js";
import { deviceLane } from "./device_lane.js";
import { button, h, plural, repeat, setText } from "./dom.js";
import { liveWidget } from "./store.js";

function selectionBar(send) {
  let name;
  const [label, moves] = [h("b.name"), h("span.row")];
  const park = button("Park", "Move its KV off the device until it is needed", () => send("park", { name }));
  const close = button("Close", "End this conversation and free its KV", confirmClose, ".danger");
  close.addEventListener("blur", () => setText(close, "Close"));
  const hide = button("Hide", "Deselect", () => send("select", { name: null }));
  const showMoves = repeat(moves, () => {
    let device;
    const el = button("", "Migrate it, and keep it there", () => send("move", { name, device }));
    return { el, update: (target) => setText(el, `Move to ${(device = target.name)}`) };
  });

  // Closing is the one action here that nothing undoes.
  function confirmClose() {
    const confirmed = close.textContent !== "Close";
    if (confirmed) send("close", { name });
    setText(close, confirmed ? "Close" : "Close for good?");
  }

  function update({ chat, devices }) {
    if (name !== chat.name) setText(close, "Close");
    setText(label, (name = chat.name));
    const closed = chat.state === "closed";
    showMoves(closed ? [] : devices.filter((each) => each.name !== chat.device && each.state !== "retired"));
    park.disabled = closed || chat.state === "parked";
    close.disabled = closed;
  }
  return { el: h("div.row.selection", {}, "Selected", label, h("span.push"), moves, park, close, hide), update };
}

function failureList() {
  const [summary, list] = [h("summary"), h("ul")];
  const el = h("details.failures.small", {}, summary, list);
  const show = repeat(list, () => {
    const item = h("li");
    return { el: item, update: (text) => setText(item, text) };
  });
  function update({ failures }) {
    el.hidden = !failures.length;
    setText(summary, plural(failures.length, "recent failure"));
    show(failures);
  }
  return { el, update };
}

function dashboard(send, banner) {
  const [model, status, lanes] = [h("b.name"), h("span.muted"), h("div")];
  const showLanes = repeat(lanes, deviceLane);
  const table = actorTable((name) => send("select", { name }));
  const [failures, selection, pane] = [failureList(), selectionBar(send), chatPane(send)];
  const detail = h("div", { hidden: "" }, selection.el, pane.el);
  const head = h("div.row.head", {}, model, h("span.push"), status);
  const el = h("section", { "aria-label": "Runtime" }, head, lanes, table.el, failures.el, banner, detail);

  function update(picture) {
    const [samples, seconds] = picture.window;
    setText(model, picture.model);
    setText(status, picture.closed ? "The runtime is closed." : picture.chat ? "" : "Select an actor to open it.");
    showLanes(picture.devices.map((device) => ({ device, samples, seconds })));
    detail.hidden = !picture.chat;
    for (const part of [table, failures, ...(picture.chat ? [selection, pane] : [])]) part.update(picture);
  }
  return { el, update };
}

export default () => liveWidget(dashboard);
