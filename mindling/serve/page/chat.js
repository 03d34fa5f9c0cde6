// What the buttons do. Each changes `state`, and then the page is drawn from that and the browser keeps it.

import { chunks, explain } from "./api.js";
import { drawExchange } from "./bubbles.js";
import { addChunk, asJsonl, asText, newReply, requestFor, textOf } from "./conversation.js";
import { byId, copy, download, element, fromTemplate, notify, setBoth } from "./dom.js";
import { buildSettings, defaultsOf, showSettings } from "./settings.js";
import { keep, recall, whenAnotherTabKeeps } from "./storage.js";

// A small model writes tokens faster than a phone can draw them, and a page that falls behind does not feel Stop.
const REDRAW_MILLISECONDS = 100;
const [draft, log, scroller] = ["draft", "log", "scroller"].map(byId);

let model, state, askForKey;
let writing = null; // The AbortController of the reply that is under way. There is never more than one.
let cleared = [];

const storedName = () => `${model.chat ? "chat" : "text"} ${model.name}`;
// Only what the user has changed is kept, so the rest follows the server's flags.
const settings = () => ({ ...defaultsOf(model), ...state.changed });

export function openChat(served, onWrongKey) {
  const isAsBefore = model?.name === served.name && model.chat === served.chat;
  [model, askForKey] = [served, onWrongKey];
  introduce();
  buildSettings(model, (name, value) => {
    state.changed[name] = value;
    store();
  });
  if (!isAsBefore) whenAnotherTabKeeps(storedName(), () => writing || show(recall(storedName())));
  show(isAsBefore ? state : recall(storedName()));
  draft.focus();
}

function introduce() {
  document.body.dataset.kind = model.chat ? "chat" : "text";
  byId("name").textContent = model.name;
  draft.ariaLabel = draft.placeholder = model.chat ? "Message 消息" : "Your text 你的文字";
  const size = (language) => model.parameters.toLocaleString(language, { notation: "compact" });
  const [context, stages] = [model.context.toLocaleString("en"), model.stages.join(" → ")];
  setBoth(byId("facts"), [
    `It has ${size("en")} parameters, and sees ${context} tokens at once.${stages && ` Stages: ${stages}.`}`,
    `它有 ${size("zh")}个参数，一次能看到 ${context} 个 token。${stages && `训练阶段：${stages}。`}`,
  ]);
  const offer = (text) => element("button", { textContent: text, onclick: () => say(text) });
  byId("prompts").replaceChildren(...model.sample_prompts.map(offer));
}

function show(stored) {
  state = { exchanges: [], changed: {}, draft: "", ...stored };
  draft.value = state.draft;
  showSettings(settings());
  draw({ toEnd: true });
}

function store() {
  state.draft = draft.value;
  if (!keep(storedName(), state)) {
    notify(["The browser cannot keep this chat. Save it before you leave.", "浏览器无法保留这段对话，离开前请先保存。"]);
  }
}

const isAtEnd = (height) => scroller.scrollHeight - scroller.scrollTop - height < 40;

/** A reader who has scrolled up is left there, unless `toEnd`. */
function draw({ toEnd = false, from = 0 } = {}) {
  const { exchanges } = state;
  const follows = toEnd || isAtEnd(scroller.clientHeight);
  while (log.children.length > exchanges.length) log.lastChild.remove();
  for (let index = from; index < exchanges.length; index++) {
    const isLast = index === exchanges.length - 1;
    const node = log.children[index] ?? log.appendChild(fromTemplate("exchange"));
    drawExchange(node, exchanges[index], { isLast, isWriting: isLast && writing !== null });
  }
  const isEmpty = exchanges.length === 0;
  byId("welcome").hidden = !isEmpty;
  byId("undo").hidden = cleared.length === 0;
  // Not `disabled`, which would take the keyboard's focus from a button that has just been pressed.
  const disable = (isOff, ...ids) => ids.forEach((id) => byId(id).setAttribute("aria-disabled", Boolean(isOff)));
  disable(writing, "send");
  disable(!writing, "stop");
  disable(writing || isEmpty, "retry");
  disable(isEmpty, "clear", "copy", "save");
  if (follows) scroller.scrollTop = isEmpty ? 0 : scroller.scrollHeight;
  if (toEnd) scroller.scrollIntoView({ block: "nearest" });
}

function update(how) {
  draw(how);
  store();
}

/** Write the last exchange's reply, going on from whatever `reply` holds. */
async function write(reply) {
  const exchange = state.exchanges.at(-1);
  const earlier = exchange.reply;
  const written = () => reply.reasoning + textOf(reply);
  const atStart = written();
  Object.assign(exchange, { reply: Object.assign(reply, { end: "broken" }), error: undefined });
  writing = new AbortController();
  notify();
  update({ toEnd: true });
  const redraws = setInterval(() => draw({ from: Math.max(0, state.exchanges.length - 1) }), REDRAW_MILLISECONDS);
  try {
    for await (const chunk of chunks(...requestFor(model, state.exchanges, settings()), writing.signal)) {
      addChunk(reply, chunk);
    }
  } catch (error) {
    if (writing.signal.aborted) reply.end = "stopped";
    else exchange.error = explain(error);
    // An attempt that brought nothing does not cost the reply that was there.
    if (exchange.error && written() === atStart) exchange.reply = earlier;
    if (error.code === "invalid_api_key") askForKey(error);
  }
  clearInterval(redraws);
  writing = null;
  update();
}

function say(text) {
  if (writing) return;
  cleared = [];
  state.exchanges.push({ said: text, reply: newReply() });
  write(newReply());
}

function send() {
  if (writing) return;
  // A base model can write from nothing, and its text stays in the box, to be changed and tried again.
  if (!model.chat) return say(draft.value.replace(/ +$/, ""));
  const text = draft.value.trim();
  if (!text) return;
  draft.value = "";
  say(text);
}

function clear() {
  writing?.abort();
  [cleared, state.exchanges] = [state.exchanges, []];
  notify();
  update();
}

function undo() {
  [state.exchanges, cleared] = [cleared, []];
  update({ toEnd: true });
}

function edit() {
  const { said } = state.exchanges.pop();
  draft.value = model.chat && draft.value ? `${said}\n${draft.value}` : said;
  update();
  draft.focus();
}

function resetSettings() {
  state.changed = {};
  showSettings(settings());
  store();
}

const ACTIONS = {
  "#send": send,
  "#stop": () => writing.abort(),
  "#retry": () => write(newReply()),
  ".continue": () => write(structuredClone(state.exchanges.at(-1).reply)),
  ".edit": edit,
  "#clear": clear,
  "#undo": undo,
  "#copy": () => copy(asText(model, state.exchanges)),
  "#save": () => download("chat.jsonl", asJsonl(model, state.exchanges, settings().system)),
  "#reset": resetSettings,
};

byId("chat").onclick = ({ target, detail }) => {
  const button = target.closest("button");
  const isSecondTap = detail > 1 && button?.id === "send";
  if (!button || button.getAttribute("aria-disabled") === "true" || isSecondTap) return;
  Object.entries(ACTIONS).find(([selector]) => button.matches(selector))?.[1]();
};

draft.oninput = store;
draft.onkeydown = (event) => {
  // In a Chinese input method, Enter accepts the characters. Safari says so only by this key code.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  if (event.ctrlKey || event.metaKey || (model.chat && !event.shiftKey)) {
    event.preventDefault();
    send();
  }
};

// A phone's keyboard or a growing draft takes room from the conversation, which must not hide its newest lines.
let height = 0;
new ResizeObserver(() => {
  if (log.firstChild && isAtEnd(height)) scroller.scrollTop = scroller.scrollHeight;
  height = scroller.clientHeight;
}).observe(scroller);

// A reply is kept when it begins and ends, and here if the page goes away in between.
addEventListener("pagehide", () => writing && store());
document.onvisibilitychange = () => writing && store();
