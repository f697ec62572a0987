// The conversation as tokens, coloured by probability, with a card of alternatives for each.
import { button, pause, spacer, takeKey } from "./controls.js";
import { cached, h } from "./dom.js";
import { clamp, count, joined, percent } from "./format.js";

// The card waits long enough for the pointer to cross a neighbouring token on its way there.
const CARD_DELAY = 120;
const TOKENS_LABEL =
  "Tokens. Left and Right choose one, Enter rewinds to it, F forks, a digit continues with that alternative.";

const spelled = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "␣") || "·";
const chipIndex = ({ target }) => (target.dataset.index ? Number(target.dataset.index) : null);

function tokenChip([text, share], dataIndex, classes) {
  const scored = share !== undefined && { dataScored: "", style: `--share: ${share}` };
  return h("span.token", { dataIndex, classes, ...scored }, text.replaceAll("\n", "↵\n") || "·");
}

/** Puts the card below the chosen token, or above it if the pane ends too soon. */
function placeCard(card) {
  const [chip] = card.parentNode.querySelector(".kva-chosen").getClientRects();
  const pane = card.offsetParent?.getBoundingClientRect();
  if (!pane) return;
  const fits = chip.bottom + card.offsetHeight <= pane.bottom;
  card.style.left = `${clamp(chip.left - pane.left - 12, 0, pane.width - card.offsetWidth)}px`;
  card.style.top = `${(fits ? chip.bottom : chip.top - card.offsetHeight) - pane.top}px`;
}

function cardContent([text, share, id, top = []], to, run, disabled) {
  const facts = joined(" · ", `token ${count(to)}`, share !== undefined && percent(share));
  const alternatives = top.map(([token, other, chance], rank) => {
    const look = { title: "Continue with this token", ariaCurrent: token === id, style: `--share: ${chance}` };
    const parts = [h("kbd", {}, `${rank + 1}`), h("code", {}, spelled(other)), h("span", {}, percent(chance))];
    return h("button.alternative", { type: "button", disabled, onclick: () => run("swap", { to, token }), ...look }, parts);
  });
  const [rewind, fork] = [() => run("rewind", { to }), () => run("fork", { to })];
  const actions = [
    button("Rewind here", "Go back to before this token. The rest is kept as a version.", rewind, { disabled }),
    button("Fork here", "Fork before this token", fork, { disabled }),
  ];
  const head = h("div.row", {}, h("code", {}, spelled(text)), spacer, h("span.muted", {}, facts));
  return [head, ...alternatives, h("div.row", {}, actions)];
}

export function tokenView(pane) {
  let chat, list, chosenCell;
  let [chosen, moves] = [null, 0];

  function choose(index) {
    moves++;
    chosenCell = chat.tokens[index];
    if (!chosenCell && chosen === null) return;
    chosen = chosenCell ? index : null;
    pane.preview(chat.usable ? chosen : null);
  }

  async function chooseSoon(index) {
    const move = ++moves;
    await pause(CARD_DELAY);
    if (move === moves) choose(index);
  }

  function run(name, fields) {
    list.focus({ preventScroll: true });
    choose(null);
    if (chat.usable) pane.act(name, fields);
  }

  function onclick(event) {
    const to = chipIndex(event);
    // A drag that selects text ends in a click too.
    if (to !== null && event.detail < 2 && getSelection().isCollapsed) run(event.shiftKey ? "fork" : "rewind", { to });
  }

  function step(by) {
    const index = clamp((chosen ?? chat.tokens.length) + by, 0, chat.tokens.length - 1);
    list.children[index]?.scrollIntoView({ block: "nearest" });
    choose(index);
  }

  function onkeydown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [to, actions] = [chosen, { ArrowLeft: () => step(-1), ArrowRight: () => step(1) }];
    if (chosenCell) {
      const fork = () => run("fork", { to });
      Object.assign(actions, { Enter: () => run("rewind", { to }), f: fork, F: fork, Escape: () => choose(null) });
      chosenCell[3]?.forEach(([token], rank) => (actions[rank + 1] = () => run("swap", { to, token })));
    }
    takeKey(event, actions)?.();
  }

  const onpointerleave = () => chooseSoon(null);
  const listAttributes = {
    tabindex: 0,
    role: "application",
    ariaLabel: TOKENS_LABEL,
    after: (element) => (list = element),
    onkeydown,
    onclick,
    onpointerleave,
    onpointerover: (event) => chooseSoon(chipIndex(event)),
    onwheel: () => choose(null),
    onblur: () => list.parentNode?.querySelector(".kva-card:hover") || choose(null),
  };
  const cardAttributes = { role: "status", after: placeCard, onpointerenter: () => moves++, onpointerleave };

  return (shown) => {
    chat = shown;
    if (chat.tokens[chosen] !== chosenCell) choose(null);
    const chips = chat.tokens.map((cell, index) => {
      const classes = { dropped: index >= (pane.at ?? Infinity), chosen: index === chosen };
      return cached(cell, [classes.dropped, classes.chosen], () => tokenChip(cell, index, classes));
    });
    const scored = chat.tokens.some((cell) => cell.length > 1);
    const note = scored ? "Hover for alternatives. Click to rewind." : "Replies made with logprobs= are coloured.";
    return h(
      "div",
      {},
      h("div.row.small.token-key", {}, "unlikely", h("i.ramp"), "likely", spacer, h("span", {}, note)),
      h("div.tokens", listAttributes, chips),
      chosenCell && h("div.card", cardAttributes, cardContent(chosenCell, chosen, run, !chat.usable)),
    );
  };
}
