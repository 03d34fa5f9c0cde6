// One reply that is under way. It takes the place of the exchange's earlier reply only once it has brought something.

import { chunks, explain } from "./api.js";
import { addChunk, historyOf, isBegun, isFinished, requestFor, textOf } from "./conversation.js";

export class Writing {
  /** It writes the reply of the chat's last exchange, going on from whatever `reply` holds. */
  constructor(model, chat, reply) {
    this.model = model;
    this.chat = chat;
    this.before = { ...chat.exchanges.at(-1), error: undefined, writingAt: undefined };
    this.history = historyOf(model, chat.exchanges);
    this.reply = { ...reply, end: "broken" };
    this.controller = new AbortController();
    this.isOver = false;
  }

  /** The exchange as this tab shows it meanwhile. */
  get shown() {
    return { ...this.before, reply: this.reply };
  }

  /** The exchange as it would stay if the writing ended now. */
  get outcome() {
    const earlier = this.before.reply;
    const isNew = textOf(this.reply) !== textOf(earlier) || this.reply.reasoning !== earlier.reasoning;
    const hasBroughtSomething = isNew && (textOf(this.reply) || (isBegun(this.reply) && !textOf(earlier)));
    const hasEnded = isFinished(this.reply) || this.reply.end === "length";
    return hasEnded || hasBroughtSomething || !isBegun(earlier) ? this.shown : this.before;
  }

  /** Returns the error that has ended it, if any. */
  async run(sampling) {
    const [route, request] = requestFor(this.model, this.history, this.shown, sampling);
    try {
      for await (const chunk of chunks(route, request, this.model, this.controller.signal)) {
        addChunk(this.reply, chunk, this.history);
      }
    } catch (error) {
      if (error.code === "context_length_exceeded" && isBegun(this.reply)) {
        // The reply had room for a few more tokens, but takes more of them when it is read back as text.
        Object.assign(this.reply, { end: "length", tokens: this.model.context, history: [] });
      } else if (!this.isOver) {
        this.end({ words: explain(error), isPassing: !error.isAboutTheRequest });
        return error;
      }
    }
    this.end();
  }

  /** Other tabs see from this that the reply is under way, and a crash loses little of it. */
  keepSoFar() {
    if (!this.isOver) this.chat.put({ ...this.outcome, writingAt: Date.now() });
  }

  stop() {
    if (this.reply.end === "broken") this.reply.end = "stopped";
    this.end();
  }

  end(error) {
    if (this.isOver) return;
    this.isOver = true;
    this.controller.abort();
    this.chat.put({ ...this.outcome, error });
  }
}
