// One conversation: its transcript, tokens or a comparison, input box, KV bar, chart and branches.
import { branchTree } from "./branch_tree.js";
import { areaChart } from "./chart.js";
import { compareView } from "./compare_view.js";
import { composer } from "./composer.js";
import { button, count, duration, figure, h, plural, setText, showState } from "./dom.js";
import { draftsOf } from "./drafts.js";
import { kvBar, snapped } from "./kv_bar.js";
import { optionsForm } from "./options_form.js";
import { tokenView } from "./token_view.js";
import { transcript, waitingList } from "./transcript.js";

// These commands do not scroll the transcript to its end.
const QUIET_COMMANDS = ["configure", "version", "compare", "closefork", "stop"];

function replyFigures() {
  const ttft = figure("to first token", "Of the last reply");
  const rate = figure("tok/s", "Of the last reply, after its first token");
  const reused = figure("reused", "Prompt tokens whose KV was already there, over all replies");
  const computed = figure("computed", "Prompt tokens that had to be computed, over all replies");
  function update(chat) {
    ttft.el.hidden = rate.el.hidden = !chat.usable;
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
    const points = timeline.map((point) => [point[0], point[1], point[2] && `−${count(point[2])}`]);
    const [from, [last, length]] = [timeline[0][0], timeline.at(-1)];
    const to = from + Math.max(1, 1.04 * (last - from));
    const remark = `${plural(rewinds.length, "rewind")} · ${count(last - from)} s of activity`;
    chart.update([...points, [to, length]], { from, to, format: count, remark });
  }
  return { el: chart.el, update };
}

/** Returns the picture's conversation with what the page knows of it. Without a kernel, nothing is in progress. */
function asShown({ chat, link, kernel, jobs }) {
  const live = link === "live";
  const own = jobs.filter((job) => job.branch === chat.branch || (job.do !== "select" && job.name === chat.name));
  const stilled = live ? {} : { state: link, busy: false, queued: 0, waiting: [], comparison: null };
  const greedy = Number(chat.options.temperature) === 0;
  const drafts = draftsOf(kernel, chat.name);
  return { ...chat, ...stilled, live, usable: live && chat.state !== "closed", greedy, jobs: own, drafts };
}

/** `banner`, if given, is placed under the input box. */
export function chatPane(send, banner = "") {
  let chat, seen, tab, revealed;
  let [at, following, peeking, scrolled] = [null, true, false, 0];
  const el = h("section.chat");
  // Commands name what is on the screen, which may be a frame behind the picture.
  function act(name, fields = {}) {
    // A step between versions leaves the message where it is, under the pointer.
    following = name !== "version" && (following || !QUIET_COMMANDS.includes(name));
    if (name === "rewind" || name === "fork") fields = { to: snapped(chat, fields.to) };
    return send(name, { ...seen, ...fields });
  }
  function compare({ index, version }) {
    act("compare", { index, pair: version ? [version - 1, version] : [0, 1] });
  }
  function preview(position) {
    at = position === null ? null : snapped(chat, position);
    drawLog();
  }
  /** A preview from the bar also scrolls to the cut. */
  function peek(position) {
    peeking = position !== null;
    preview(position);
    const cut = peeking && tab.el.querySelector(".kva-dropped:not(:empty)");
    if (!cut) return follow();
    const offset = cut.getClientRects()[0]?.top - scroller.getBoundingClientRect().top;
    if (offset < 30 || offset > scroller.clientHeight - 30) scroller.scrollTop += offset - scroller.clientHeight / 2;
  }
  const messages = transcript({ act, preview, compare, redraw: drawLog });
  const [tokens, comparison, bar] = [tokenView(act, preview, el), compareView(act), kvBar(act, peek)];
  const [options, waiting] = [optionsForm(act), waitingList()];
  const [input, figures, chart, tree] = [composer(act, drawLog), replyFigures(), timelineChart(), branchTree(act)];
  const [name, place, state] = [h("b.name"), h("span.muted"), h("span.state")];

  const tabs = [
    [button("Chat", "Show messages", () => showTab(messages), ".tab"), messages],
    [button("Tokens", "Show tokens and their probabilities", () => showTab(tokens), ".tab"), tokens],
  ];
  function showTab(shown) {
    tab = shown;
    if (chat?.comparison) act("compare");
    if (chat) drawLog();
    follow();
  }
  const toggle = button("Options", "Sampling, stop strings and the context", () => {
    options.el.hidden = !options.el.hidden;
    toggle.ariaExpanded = !options.el.hidden;
  });
  toggle.ariaExpanded = false;

  const scroller = h("div.scroller", {}, messages.el, tokens.el, comparison.el, waiting.el);
  scroller.addEventListener("scroll", () => {
    // Only scrolling up lets go of the end: text may arrive between a scroll and its event.
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24) following = true;
    else if (scroller.scrollTop < scrolled && !peeking) following = false;
    scrolled = scroller.scrollTop;
  });
  scroller.addEventListener("wheel", tokens.dismiss, { passive: true });
  function follow() {
    if (following && !chat?.comparison) scroller.scrollTop = scroller.scrollHeight;
  }
  // JupyterLab may attach an output only after its first drawing, when there was nothing to scroll yet.
  new ResizeObserver(follow).observe(scroller);

  const switcher = h("span.tabs", { role: "group", "aria-label": "View" }, ...tabs.map(([control]) => control));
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
    const shown = chat.comparison ? comparison : tab;
    const opens = shown === comparison && comparison.el.hidden;
    for (const view of [messages, tokens, comparison]) view.el.hidden = view !== shown;
    for (const [control, view] of tabs) control.ariaPressed = view === shown;
    shown.update(chat, at);
    if (opens) {
      scroller.scrollTop = 0;
      if (el.matches(":focus-within")) comparison.focus();
    }
    input.update(chat);
    bar.update(chat, at);
  }

  function update(picture) {
    chat = asShown(picture);
    if (chat.branch !== seen?.branch) [at, following] = [null, true];
    el.ariaLabel = `Conversation ${chat.name}`;
    setText(name, chat.name);
    setText(place, `${chat.device} · ${chat.engine}`);
    showState(state, picture.unheard && chat.state === "idle" ? "waiting" : chat.state);
    drawLog();
    bar.followPointer();
    for (const part of [options, waiting, figures, chart, tree]) part.update(chat);
    if (at === null || at === chat.tokens.length) follow();
  }

  /** Scrolls to the message at `depth` on the path, unless that is the one that was last revealed. */
  function reveal(depth) {
    const place = `${chat.branch} ${depth} ${!chat.comparison}`;
    const shown = chat.comparison ? comparison : messages;
    const row = shown.el.querySelector(`[data-depth="${depth}"]`);
    if (place === revealed || !row?.checkVisibility()) return;
    [revealed, following] = [place, false];
    scroller.scrollTop += row.getBoundingClientRect().top - scroller.getBoundingClientRect().top - scroller.clientHeight / 3;
  }
  return { el, update, reveal };
}
