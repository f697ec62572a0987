// One conversation: its transcript or tokens, input box, KV bar, chart and branches.
import { branchTree } from "./branch_tree.js";
import { areaChart } from "./chart.js";
import { button, count, duration, figure, h, plural, setText, showState } from "./dom.js";
import { kvBar } from "./kv_bar.js";
import { optionsForm } from "./options_form.js";
import { tokenView } from "./token_view.js";
import { textBox, transcript } from "./transcript.js";

const LABELLED_REWINDS = 8;

function replyFigures() {
  const ttft = figure("to first token", "Of the last reply");
  const rate = figure("tok/s", "Of the last reply, after its first token");
  const reused = figure("reused", "Prompt tokens whose KV was already there, over all replies");
  const computed = figure("computed", "Prompt tokens that had to be computed, over all replies");
  function update(chat) {
    ttft.set(duration(chat.ttft));
    rate.set(chat.rate ? count(chat.rate) : "–");
    reused.set(count(chat.reused));
    computed.set(count(chat.computed));
  }
  return { el: h("div.row.figures", {}, ttft.el, rate.el, reused.el, computed.el), update };
}

function timelineChart() {
  const chart = areaChart("KV length over time", "kv-chart");
  function update({ timeline }) {
    const rewinds = timeline.filter((point) => point[2]);
    const labelled = new Set(rewinds.slice(-LABELLED_REWINDS));
    const points = timeline.map((point) => [point[0], point[1], labelled.has(point) && `−${count(point[2])}`]);
    const [from, [last, length]] = [timeline[0][0], timeline.at(-1)];
    const to = from + Math.max(1, 1.04 * (last - from));
    const remark = `${plural(rewinds.length, "rewind")} · ${count(last - from)} s of activity`;
    chart.update([...points, [to, length]], { from, to, format: count, remark });
  }
  return { el: chart.el, update };
}

function composer(act) {
  let unsent;
  const box = textBox("Send a message", submit);
  const send = button("Send", "Send (Enter)", submit, ".primary");
  const stop = button("Stop", "Stop the reply, and keep what it has written", () => act("stop"), ".danger");
  const resume = button("Continue", "Carry on from the end of the log", () => act("resume"));
  const again = button("Regenerate", "", () => act("regenerate"));

  function submit() {
    if (!box.value.trim()) return;
    act("send", { text: box.value });
    box.value = "";
  }

  function update(chat) {
    const closed = chat.state === "closed";
    if (chat.unsent[0] > unsent && !box.value) box.value = chat.unsent[1];
    unsent = chat.unsent[0];
    box.disabled = send.disabled = closed;
    box.placeholder = closed ? "This conversation is closed" : "Send a message";
    stop.disabled = !chat.busy;
    resume.hidden = closed || !chat.unfinished;
    const greedy = Number(chat.options.temperature) === 0;
    again.title = `Write the last reply again. ${greedy ? "Raise the temperature to vary it." : "The seed is fresh."}`;
    again.disabled = closed || chat.messages.at(-1)?.role !== "assistant";
  }
  return { el: h("div.composer", {}, box, h("div.row", {}, resume, again, stop, send)), update };
}

/** `banner`, if given, is placed under the input box. */
export function chatPane(send, banner = "") {
  let chat, error, seen;
  let [at, following, peeking, scrolled] = [null, true, false, 0];
  const el = h("section.chat");
  // Commands name what is on the screen, which may be a frame behind the store.
  const act = (name, fields) => {
    following ||= name !== "configure";
    send(name, { ...seen, ...fields });
  };
  function preview(position) {
    at = position;
    drawLog();
  }
  /** A preview from the bar also scrolls to the cut. */
  function peek(position) {
    peeking = position !== null;
    preview(position);
    const cut = peeking && (tokens.el.hidden ? messages : tokens).el.querySelector(".kva-dropped:not(:empty)");
    if (!cut) return follow();
    const offset = cut.getClientRects()[0]?.top - scroller.getBoundingClientRect().top;
    if (offset < 30 || offset > scroller.clientHeight - 30) scroller.scrollTop += offset - scroller.clientHeight / 2;
  }
  const [messages, tokens, bar] = [transcript(act, preview), tokenView(act, preview, el), kvBar(act, peek)];
  const options = optionsForm(act);
  const [input, figures, chart, tree] = [composer(act), replyFigures(), timelineChart(), branchTree(act)];
  const [name, place, state] = [h("b.name"), h("span.muted"), h("span.state")];

  const tabs = [
    [button("Chat", "Show messages", () => showTab(messages), ".tab"), messages],
    [button("Tokens", "Show tokens and their probabilities", () => showTab(tokens), ".tab"), tokens],
  ];
  function showTab(shown) {
    for (const [tab, view] of tabs) [tab.ariaPressed, view.el.hidden] = [view === shown, view !== shown];
    if (chat) drawLog();
    follow();
  }
  const toggle = button("Options", "Sampling options", () => {
    options.el.hidden = !options.el.hidden;
    toggle.ariaExpanded = !options.el.hidden;
  });
  toggle.ariaExpanded = false;

  const scroller = h("div.scroller", {}, messages.el, tokens.el);
  scroller.addEventListener("scroll", () => {
    // Only scrolling up lets go of the end: text may arrive between a scroll and its event.
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24) following = true;
    else if (scroller.scrollTop < scrolled && !peeking) following = false;
    scrolled = scroller.scrollTop;
  });
  scroller.addEventListener("wheel", tokens.dismiss, { passive: true });
  function follow() {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }
  // JupyterLab may attach an output after its first drawing, when there was nothing to scroll.
  new ResizeObserver(follow).observe(scroller);

  const switcher = h("span.tabs", { role: "group", "aria-label": "View" }, ...tabs.map(([tab]) => tab));
  el.append(
    h("div.row.head", {}, name, state, place, h("span.push"), h("span.row", {}, switcher, toggle)),
    options.el,
    scroller,
    input.el,
    banner,
    bar.el,
    h("div.panels", {}, chart.el, tree.el),
    figures.el,
  );
  showTab(messages);

  function drawLog() {
    if (at > chat.tokens.length) at = null;
    seen = { branch: chat.branch, revision: chat.revision };
    (tokens.el.hidden ? messages : tokens).update(chat, at);
    bar.update(chat, at);
  }

  function update(picture) {
    ({ chat, error } = picture);
    if (chat.branch !== seen?.branch) [at, following] = [null, true];
    el.ariaLabel = `Conversation ${chat.name}`;
    setText(name, chat.name);
    setText(place, `${chat.device} · ${chat.engine}${chat.queued ? ` · ${count(chat.queued)} waiting` : ""}`);
    showState(state, chat.state);
    drawLog();
    for (const part of [options, input, figures, chart, tree]) part.update(chat, error);
    if (at === null || at === chat.tokens.length) follow();
  }
  return { el, update };
}
