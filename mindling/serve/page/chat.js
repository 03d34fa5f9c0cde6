// What the buttons do. Each changes `chat`, which the browser keeps, and then the page is drawn from that.

import { drawExchange } from "./bubbles.js";
import { isAnswered, isBeingWritten, isFinished, newExchange, newReply } from "./conversation.js";
import { byId, copy, download, element, fromTemplate, notify, setBoth } from "./dom.js";
import { KeptChat } from "./kept.js";
import { asText, rowsOf } from "./saving.js";
import { buildSettings, defaultsOf, showSettings } from "./settings.js";
import { whenAnotherTabKeeps } from "./storage.js";
import { Writing } from "./writing.js";

// A small model writes tokens faster than a phone can draw them, and a page that falls behind does not feel Stop.
const REDRAW_MILLISECONDS = 100;
const KEEP_MILLISECONDS = 1000;
const [draft, log, scroller] = ["draft", "log", "scroller"].map(byId);

let model, chat, checkServer;
let writing = null; // The reply that this tab has under way. There is never more than one.
let cleared = [];

const settings = () => ({ ...defaultsOf(model), ...chat.changed });

/** Show the chat of the model that is served now. `onFailure` is told when a request fails, and looks for the cause. */
export function openChat(served, onFailure) {
  checkServer = onFailure;
  if (JSON.stringify(served) === JSON.stringify(model)) return draw();
  const before = model;
  model = served;
  introduce();
  buildSettings(model, (name, value) => chat.changeSettings({ ...chat.changed, [name]: value }));
  if (!before) loadChat();
  else if (before.fingerprint !== model.fingerprint || before.chat !== model.chat) changeOver(before);
  showSettings(settings());
  draw({ toEnd: true });
}

function loadChat() {
  chat = new KeptChat(model);
  cleared = [];
  draft.value = chat.draft;
}

/** The earlier model's chat stays with that model. What the user was about to ask comes along. */
function changeOver(before) {
  writing?.end();
  writing = null;
  const last = chat.exchanges.at(-1);
  if (last?.error && !isAnswered(last)) takeBack(before, last);
  const typed = draft.value;
  chat.draft = "";
  loadChat();
  if (typed !== draft.value) chat.draft = draft.value = [typed, draft.value].filter(Boolean).join("\n");
  notify([
    `The server now has another model, ${model.name}. The earlier chat comes back when its model does.`,
    `服务器已换成另一个模型 ${model.name}。换回原来的模型时，之前的对话会恢复。`,
  ]);
}

function introduce() {
  document.body.dataset.kind = model.chat ? "chat" : "text";
  byId("name").textContent = model.name;
  draft.ariaLabel = draft.placeholder = model.chat ? "Message 消息" : "Your text 你的文字";
  const size = (language) => model.parameters.toLocaleString(language, { notation: "compact" });
  const [context, stages] = [model.context.toLocaleString("en"), model.stages.join(" → ")];
  setBoth(byId("facts"), [
    `It has ${size("en")} parameters, and sees ${context} tokens at once.${stages && ` Stages: ${stages}.`}`,
    `它有 ${size("zh")}个参数，一次能看到 ${context} 个词元。${stages && `训练阶段：${stages}。`}`,
  ]);
  const offer = (text) => element("button", { textContent: text, onclick: () => say(text) });
  byId("prompts").replaceChildren(...model.sample_prompts.map(offer));
}

const isAtEnd = (height) => scroller.scrollHeight - scroller.scrollTop - height < 40;

/** A reader who has scrolled up is left there, unless `toEnd`. With `onlyId`, no other exchange has changed. */
function draw({ toEnd = false, onlyId } = {}) {
  const { exchanges } = chat;
  const follows = toEnd || isAtEnd(scroller.clientHeight);
  while (log.children.length > exchanges.length) log.lastChild.remove();
  exchanges.forEach((exchange, index) => {
    if (onlyId && exchange.id !== onlyId) return;
    const node = log.children[index] ?? log.appendChild(fromTemplate("exchange"));
    const isLast = index === exchanges.length - 1;
    if (exchange.id === writing?.before.id) drawExchange(node, model, writing.shown, { isLast, writer: "here" });
    else drawExchange(node, model, exchange, { isLast, writer: isBeingWritten(exchange) ? "elsewhere" : null });
  });
  const isEmpty = exchanges.length === 0;
  byId("welcome").hidden = !isEmpty;
  byId("undo").hidden = cleared.length === 0;
  // Not `disabled`, which would take the keyboard's focus from a button that has just been pressed.
  const disable = (isOff, ...ids) => ids.forEach((id) => byId(id).setAttribute("aria-disabled", Boolean(isOff)));
  disable(writing, "send");
  disable(!writing, "stop");
  disable(writing || isEmpty || isBeingWritten(exchanges.at(-1)), "retry");
  disable(isEmpty, "clear", "copy", "save");
  if (isEmpty && toEnd) scroller.scrollTop = 0;
  else if (!isEmpty && follows) scroller.scrollTop = scroller.scrollHeight;
  if (toEnd) scroller.scrollIntoView({ block: "nearest" });
}

/** Write the last exchange's reply, going on from whatever `reply` holds. */
async function write(reply) {
  if (writing) return;
  const { system, ...sampling } = settings();
  const attempt = (writing = new Writing(model, chat, reply ?? newReply(system)));
  notify();
  attempt.keepSoFar();
  draw({ toEnd: true });
  const timers = [
    setInterval(() => draw({ onlyId: attempt.before.id }), REDRAW_MILLISECONDS),
    setInterval(() => attempt.keepSoFar(), KEEP_MILLISECONDS),
  ];
  const error = await attempt.run(sampling);
  timers.forEach(clearInterval);
  if (writing === attempt) writing = null;
  draw();
  if (error) checkServer(error);
}

function say(text) {
  if (writing) return;
  cleared = [];
  chat.put(newExchange(text, chat.exchanges));
  write();
}

function send() {
  if (writing) return;
  // A base model can write from nothing, and its text stays in the box, to be changed and tried again.
  if (!model.chat) return say(draft.value.replace(/ +$/, ""));
  const text = draft.value.trim();
  if (!text) return;
  chat.draft = draft.value = "";
  say(text);
}

function clear() {
  writing?.stop();
  cleared = chat.exchanges;
  cleared.forEach((exchange) => chat.remove(exchange));
  notify();
  draw({ toEnd: true });
}

function undo() {
  cleared.forEach((exchange) => chat.put(exchange));
  cleared = [];
  draw({ toEnd: true });
}

/** Put a message that was sent to `addressee` back into the box. */
function takeBack(addressee, exchange) {
  chat.remove(exchange);
  chat.draft = draft.value = addressee.chat && draft.value ? `${exchange.said}\n${draft.value}` : exchange.said;
}

function edit() {
  takeBack(model, chat.exchanges.at(-1));
  draw();
  draft.focus();
}

function save() {
  const rows = rowsOf(model, chat.exchanges);
  if (!rows.length) return notify(["There is no whole reply to save yet.", "还没有可保存的完整回复。"]);
  download("chat.jsonl", rows.map((row) => `${JSON.stringify(row)}\n`).join(""));
  if (model.chat && !chat.exchanges.every(({ reply }) => isFinished(reply))) {
    notify(["Saved. The file teaches only the replies that are whole.", "已保存。文件只把完整的回复用于训练。"]);
  }
}

function resetSettings() {
  chat.changeSettings({});
  showSettings(settings());
}

const ACTIONS = {
  "#send": send,
  "#stop": () => writing.stop(),
  "#retry": () => write(),
  ".continue": () => write(structuredClone(chat.exchanges.at(-1).reply)),
  ".edit": edit,
  "#clear": clear,
  "#undo": undo,
  "#copy": () => copy(asText(model, chat.exchanges)),
  "#save": save,
  "#reset": resetSettings,
};

byId("chat").onclick = ({ target, detail }) => {
  const button = target.closest("button");
  const isSecondTap = detail > 1 && button?.id === "send";
  if (!button || button.getAttribute("aria-disabled") === "true" || isSecondTap) return;
  Object.entries(ACTIONS).find(([selector]) => button.matches(selector))?.[1]();
};

draft.oninput = () => (chat.draft = draft.value);
draft.onkeydown = (event) => {
  // In a Chinese input method, Enter accepts the characters. Safari says so only by this key code.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  if (event.ctrlKey || event.metaKey || (model.chat && !event.shiftKey)) {
    event.preventDefault();
    send();
  }
};

whenAnotherTabKeeps((name) => {
  const changedBefore = chat?.changed;
  if (!chat?.read(name)) return;
  if (chat.changed !== changedBefore) showSettings(settings());
  draw();
});

// A phone's keyboard or a growing draft takes room from the conversation, which must not hide its newest lines.
let height = 0;
new ResizeObserver(() => {
  if (log.firstChild && isAtEnd(height)) scroller.scrollTop = scroller.scrollHeight;
  height = scroller.clientHeight;
}).observe(scroller);

addEventListener("pagehide", () => {
  writing?.end();
  // Another tab may have typed since, but a tab that is still open has its own copy.
  if (chat && draft.value) chat.draft = draft.value;
});
// The Back button may wake the page as it was, and it has then missed what other tabs have done.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
