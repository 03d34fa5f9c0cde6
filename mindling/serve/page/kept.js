// One model's chat, as the browser keeps it. A model is known by its weights, since many folders are called `sft`.
//
// Each exchange is kept under a name of its own, and a tab writes only what it has changed itself. So two tabs can
// send at the same moment, and neither overwrites the other.

import { newExchange } from "./conversation.js";
import { notify } from "./dom.js";
import { keep, namesBeginning, recall } from "./storage.js";

const CANNOT_KEEP = [
  "The browser cannot keep this chat. Save it before you leave.",
  "浏览器无法保留这段对话，离开前请先保存。",
];

export class KeptChat {
  constructor(model) {
    this.place = `${model.chat ? "chat" : "text"} with ${model.fingerprint}: `;
    this.takeOverFrom(`${model.chat ? "chat" : "text"} ${model.name}`);
    this.exchanges = [];
    /** Only the settings that the user has changed, so the rest follows the server's flags. */
    this.changed = {};
    for (const name of namesBeginning(this.place)) this.read(name);
  }

  /** Take in what is kept under this name. Says whether it belongs to this chat. */
  read(name) {
    if (!name.startsWith(this.place)) return false;
    const [kind, id] = name.slice(this.place.length).split(" ");
    if (kind === "settings") this.changed = recall(name) ?? {};
    if (kind === "exchange") this.replace(id, recall(name));
    return kind !== "draft";
  }

  put(exchange) {
    this.replace(exchange.id, exchange);
    // A lost connection is soon no longer true, and leaving the page looks just like one.
    this.write(`exchange ${exchange.id}`, exchange.error?.isPassing ? { ...exchange, error: undefined } : exchange);
  }

  remove({ id }) {
    this.replace(id, null);
    this.write(`exchange ${id}`, null);
  }

  changeSettings(changed) {
    this.changed = changed;
    this.write("settings", changed);
  }

  /** Each tab has its own. A new tab begins with the one that was typed last. */
  get draft() {
    return recall(`${this.place}draft`, "sessionStorage") ?? recall(`${this.place}draft`) ?? "";
  }

  set draft(text) {
    keep(`${this.place}draft`, text, "sessionStorage");
    this.write("draft", text || null);
  }

  replace(id, exchange) {
    const others = this.exchanges.filter((each) => each.id !== id);
    this.exchanges = exchange ? [...others, exchange].sort((a, b) => (a.id < b.id ? -1 : 1)) : others;
  }

  write(name, value) {
    if (!keep(this.place + name, value)) notify(CANNOT_KEEP);
  }

  /** Version 0.1 kept a chat whole, under the model's name. It goes to the first model that has that name. */
  takeOverFrom(name) {
    const earlier = recall(name);
    if (!earlier) return;
    const values = { settings: earlier.changed, draft: earlier.draft };
    const exchanges = [];
    for (const { said, reply } of earlier.exchanges) {
      const exchange = newExchange(said, exchanges);
      exchange.reply = { ...reply, system: earlier.changed.system ?? "", history: exchanges.map(({ id }) => id) };
      exchanges.push(exchange);
      values[`exchange ${exchange.id}`] = exchange;
    }
    if (Object.entries(values).every(([part, value]) => keep(this.place + part, value))) keep(name, null);
  }
}
