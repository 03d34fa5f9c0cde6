// The conversation as a file or as text. Both hold only what really happened.

import { isAnswered, isFinished, messagesOf, systemMessages, textOf } from "./conversation.js";

/** Rows that `mindling sft`, or for a base model `mindling pretrain`, can train on. */
export function rowsOf(model, exchanges) {
  if (model.chat) return chatsOf(exchanges).map(chatRow);
  return exchanges.filter(isAnswered).map(({ said, reply }) => {
    const text = said + reply.content;
    return isFinished(reply) ? { text } : { text, finish_reason: reply.end };
  });
}

/**
 * Each whole reply, after just what the model was shown when it wrote it. Usually that is the chat so far, and all
 * make one chat. Another begins where the system prompt was changed, or where old exchanges no longer fitted.
 */
function chatsOf(exchanges) {
  const chats = [];
  for (const exchange of exchanges.filter(({ reply }) => isFinished(reply))) {
    const { system, history } = exchange.reply;
    const shown = exchanges.filter(({ id }) => history.includes(id));
    const last = chats.at(-1);
    const goesOn = last?.system === system && last.exchanges.every((each, index) => each === shown[index]);
    const taught = goesOn ? chats.pop().taught : [];
    chats.push({ system, exchanges: [...shown, exchange], taught: [...taught, exchange] });
  }
  return chats;
}

/** A weight of 0 marks a reply to read but not to learn: it was cut off, or it was written after something else. */
function chatRow({ system, exchanges, taught }) {
  const messages = systemMessages(system);
  for (const exchange of exchanges) {
    const [question, answer] = messagesOf(exchange, true);
    messages.push(question, taught.includes(exchange) ? answer : { ...answer, weight: 0 });
  }
  return { messages };
}

export function asText(model, exchanges) {
  function spoken({ said, reply }) {
    const words = isFinished(reply) ? textOf(reply) : `${textOf(reply)} […]`;
    return model.chat ? `You 你: ${said}\n\n${model.name}: ${words}` : said + words;
  }
  return exchanges.map(spoken).join("\n\n");
}
