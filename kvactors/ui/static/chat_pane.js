// One conversation: its transcript, tokens or a comparison, input box, KV bar, chart and branches.
import { branchTree } from "./branch_tree.js";
import { areaChart } from "./chart.js";
import { compareView } from "./compare_view.js";
import { composer } from "./composer.js";
import { button, figure, spacer, stateBadge } from "./controls.js";
import { h } from "./dom.js";
import { draftsOf } from "./drafts.js";
import { count, duration, plural } from "./format.js";
import { kvBar, snapped } from "./kv_bar.js";
import { optionsForm } from "./options_form.js";
import { tokenView } from "./token_view.js";
import { transcript, waitingList } from "./transcript.js";

// These commands do not scroll the transcript to its end.
const QUIET_COMMANDS = ["configure", "compare", "closefork", "stop"];

const replyFigures = ({ usable, ttft, rate, reused, computed }) => [
  usable && figure(duration(ttft), "to first token", "Of the last reply"),
  usable && figure(rate ? count(rate) : "–", "tok/s", "Of the last reply, after its first token"),
  figure(count(reused), "reused", "Prompt tokens whose KV was already there, over all replies"),
  figure(count(computed), "computed", "Prompt tokens that had to be computed, over all replies"),
];

function timelineChart({ timeline }) {
  const points = timeline.map(([seconds, length, dropped]) => [seconds, length, dropped && `−${count(dropped)}`]);
  const [from, [last, length]] = [timeline[0][0], timeline.at(-1)];
  const to = from + Math.max(1, 1.04 * (last - from));
  const remark = `${plural(points.filter(([, , label]) => label).length, "rewind")} · ${count(last - from)} s of activity`;
  return areaChart("KV length over time", "kv-chart", [...points, [to, length]], { from, to, format: count, remark });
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

/** Returns a function of the picture, of the error's `banner`, and of the depth of a message to scroll to. */
export function chatPane(send) {
  let chat, revealed;
  let [showsTokens, showsOptions] = [false, false];
  let [following, seeking, scrolled] = [true, false, 0];
  /** What the parts share. `at` is how many tokens the previewed rewind keeps, or null. */
  const pane = { at: null, unfolded: new Map(), act, preview };
  const [tokens, bar, options, tree] = [tokenView, kvBar, optionsForm, branchTree].map((part) => part(pane));

  /** Sends a command that names the conversation as it is on the screen, so that the kernel can refuse it as stale. */
  function act(name, fields = {}) {
    // A step between versions leaves the message where it is, under the pointer.
    following = name !== "version" && (following || !QUIET_COMMANDS.includes(name));
    if (name === "rewind" || name === "fork") fields = { to: snapped(chat, fields.to) };
    return send(name, { branch: chat.branch, revision: chat.revision, ...fields });
  }

  function preview(position, { scroll } = {}) {
    [pane.at, seeking] = [position === null ? null : snapped(chat, position), scroll];
  }

  /** Scrolling up lets go of the end, and scrolling down to near it takes hold again. */
  function noteScroll({ scrollTop, scrollHeight, clientHeight }) {
    const [left, up] = [scrollHeight - scrollTop - clientHeight, scrollTop < scrolled];
    if (scrollTop !== scrolled) following = up ? left < 2 : following || left < 24;
    scrolled = scrollTop;
  }

  /** Scrolls to the message at `depth` if that is new, or to a cut that the bar previews, or with the end. */
  function scroll(scroller, isNew, depth) {
    if (isNew) [following, revealed] = [true, null];
    else noteScroll(scroller);
    const offset = (element) => element.getClientRects()[0]?.top - scroller.getBoundingClientRect().top;
    const place = `${chat.branch} ${depth} ${!chat.comparison}`;
    const row = place !== revealed && scroller.querySelector(`[data-depth="${depth}"]`);
    const cut = seeking && scroller.querySelector(".kva-dropped:not(:empty)");
    if (row && scroller.clientHeight) {
      [revealed, following] = [place, false];
      scroller.scrollTop += offset(row) - scroller.clientHeight / 3;
    } else if (cut && (offset(cut) < 30 || offset(cut) > scroller.clientHeight - 30)) {
      scroller.scrollTop += offset(cut) - scroller.clientHeight / 2;
    } else if (following && !chat.comparison && (pane.at ?? Infinity) >= chat.tokens.length) {
      scroller.scrollTop = scroller.scrollHeight;
    }
    [scrolled, seeking] = [scroller.scrollTop, false];
  }

  function heading(unheard) {
    function tab(label, title, ofTokens) {
      function show() {
        showsTokens = ofTokens;
        if (chat.comparison) act("compare");
      }
      return button(label, title, show, { kind: ".tab", ariaPressed: !chat.comparison && ofTokens === showsTokens });
    }
    const tabs = [tab("Chat", "Show messages", false), tab("Tokens", "Show tokens and their probabilities", true)];
    const toggle = () => (showsOptions = !showsOptions);
    const controls = [
      h("span.tabs", { role: "group", ariaLabel: "View" }, tabs),
      button("Options", "Sampling, stop strings and the context", toggle, { ariaExpanded: showsOptions }),
    ];
    const state = stateBadge(unheard && chat.state === "idle" ? "waiting" : chat.state);
    const place = h("span.muted", {}, `${chat.device} · ${chat.engine}`);
    return h("div.row.head", {}, h("b.name", {}, chat.name), state, place, spacer, h("span.row", {}, controls));
  }

  return (picture, banner, depth) => {
    if (picture.chat.branch !== chat?.branch) [pane.at, following] = [null, true];
    chat = asShown(picture);
    if (pane.at > chat.tokens.length || !chat.usable) pane.at = null;
    const kv = bar(chat); // This comes first, as it moves a preview that lies under the pointer.
    const log = chat.comparison ? compareView(chat, pane) : showsTokens ? tokens(chat) : transcript(chat, pane);
    const after = (scroller, isNew) => scroll(scroller, isNew, depth);
    return h(
      "section.chat",
      { ariaLabel: `Conversation ${chat.name}` },
      heading(picture.unheard),
      showsOptions && options(chat),
      showsOptions && banner,
      h("div.scroller", { onscroll: ({ target }) => noteScroll(target), after }, log, waitingList(chat)),
      composer(chat, pane),
      !showsOptions && banner,
      kv,
      h("div.panels", {}, timelineChart(chat), tree(chat)),
      h("div.row.figures", {}, replyFigures(chat)),
    );
  };
}
