// Dashboard's entry point: the device lanes, the actor table, and the selected actor.
import { actorTable } from "./actor_table.js";
import { chatPane } from "./chat_pane.js";
import { askingButton, button, spacer } from "./controls.js";
import { deviceLane } from "./device_lane.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { liveWidget } from "./live_widget.js";

function selectionBar({ chat, selected: { name, stored }, devices, jobs, link, closed }, send) {
  const live = link === "live";
  const usable = live && chat !== null && chat.state !== "closed";

  /** A button whose command waits is only aria-disabled, as `disabled` would take its focus. */
  function waitingButton(label, title, command, { device, disabled }) {
    const waits = jobs.some((job) => job.do === command && job.name === name && job.device === device);
    const ask = () => waits || send(command, { name, device });
    return button(waits ? `${label}: waiting` : label, title, ask, { ariaDisabled: waits, disabled });
  }
  const moves = devices
    .filter((each) => usable && each.name !== chat.device && each.state !== "retired")
    .map((each) => waitingButton(`Move to ${each.name}`, "Migrate it, and keep it there", "move", { device: each.name }));
  const [select, close] = [(name) => () => send("select", { name }), (erase) => () => send("close", { name, erase })];
  const closes = stored ? "Free its memory. It stays in the store." : "End this conversation and free its KV";
  const closing = { key: name, classes: { danger: !stored }, disabled: !usable };
  const erasing = { key: name, kind: ".danger", disabled: !live || closed };
  const parking = { disabled: !usable || chat.state === "parked" };
  const buttons = [
    stored && !usable && button("Open", "Load it from the store", select(name), { disabled: !live || closed }),
    waitingButton("Park", "Move its KV off the device until it is needed", "park", parking),
    askingButton("Close", !stored && "Close for good?", closes, close(false), closing),
    stored && askingButton("Delete", "Delete for good?", "Erase it from the store", close(true), erasing),
    button("Hide", "Deselect", select(null), { disabled: !live }),
  ];
  return h("div.row.selection", {}, "Selected", h("b.name", {}, name), spacer, h("span.row", {}, moves), buttons);
}

function failureList(failures) {
  const list = h("ul", {}, failures.map((text) => h("li", {}, text)));
  return h("details.failures.small", {}, h("summary", {}, plural(failures.length, "recent failure")), list);
}

function dashboard(send) {
  const [table, pane] = [actorTable(send), chatPane(send)];

  return (picture, banner) => {
    const { selected, failures, closed, unheard, link } = picture;
    const hint = !selected && link === "live" && "Select an actor to open it.";
    const status = closed ? "The runtime is closed." : unheard ? "Waiting for the kernel" : hint;
    return h(
      "section",
      { ariaLabel: "Runtime" },
      h("div.row.head", {}, h("b.name", {}, picture.model), spacer, h("span.muted", {}, status)),
      h("div", {}, picture.devices.map((device) => deviceLane(device, link))),
      table(picture),
      failures.length > 0 && failureList(failures),
      banner,
      selected && selectionBar(picture, send),
      picture.chat && pane(picture),
    );
  };
}

export default () => liveWidget(dashboard);
