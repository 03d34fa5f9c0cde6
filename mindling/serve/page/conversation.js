// The conversation as data, and as the API's requests. The server remembers nothing, so each request holds it all.
//
// An exchange is { id, said, reply, error, writingAt }. A reply's `end` is the API's finish_reason, or "stopped" if
// the user ended it, or "broken" from its start until one of those is known. A reply also knows what the model was
// shown: the `system` prompt, and the ids of the exchanges in its `history`.

// The server takes 1 MiB. Turns further back than this are far outside a model's context.
const MOST_HISTORY_BYTES = 500_000;
// A tab renews `writingAt` while it writes. A browser may let a hidden tab do that only once a minute.
const MOST_SILENT_MILLISECONDS = 90_000;

/** Ids sort in the order of sending, even if the clock is put back. Their random end tells two tabs apart. */
export function newExchange(said, earlier) {
  const time = Math.max(Date.now(), parseInt(earlier.at(-1)?.id ?? 0) + 1);
  return { id: `${time}-${Math.random().toString(36).slice(2, 8)}`, said, reply: newReply("") };
}

export function newReply(system) {
  return { content: "", reasoning: "", calls: [], end: "broken", dropped: false, tokens: 0, system, history: [] };
}

export const isBegun = (reply) => Boolean(reply.content || reply.reasoning || reply.calls.length);
export const isFinished = (reply) => reply.end === "stop" || reply.end === "tool_calls";
export const isBeingWritten = ({ writingAt }) => Date.now() - (writingAt ?? 0) < MOST_SILENT_MILLISECONDS;
export const callsOf = (reply) => reply.calls.map((call) => `${call.function.name}(${call.function.arguments})`);

/** The words and the calls, without the thoughts. */
export const textOf = (reply) => [reply.content, ...callsOf(reply)].filter(Boolean).join("\n");

// A message that was refused stays on the page, but must not spoil every later request.
export const isAnswered = ({ reply }) => Boolean(textOf(reply)) || isFinished(reply);

/** The server makes room by dropping the start of a text, or earlier exchanges, but never a part of the last one. */
export const isOutOfRoom = (model, reply) => model.chat && reply.tokens >= model.context && !reply.history.length;

export function canContinue(model, reply) {
  return isBegun(reply) && !isFinished(reply) && !reply.calls.length && !isOutOfRoom(model, reply);
}

/** The exchanges that the model is shown before the last one. */
export function historyOf(model, exchanges) {
  if (!model.chat) return [];
  const settled = exchanges.slice(0, -1).filter((each) => isAnswered(each) && !isBeingWritten(each));
  let bytes = 0;
  function isTooMuch(exchange) {
    bytes += new TextEncoder().encode(JSON.stringify(messagesOf(exchange, true))).length;
    return bytes > MOST_HISTORY_BYTES;
  }
  return settled.slice(settled.findLastIndex(isTooMuch) + 1);
}

/** The route and the body that ask for a reply to `said`, or for the rest of it if it has begun. */
export function requestFor(model, history, { said, reply }, sampling) {
  const goesOn = isBegun(reply);
  const common = { ...sampling, stream_options: { include_usage: true } };
  if (!model.chat) {
    return ["completions", { ...common, prompt: said + reply.content, truncation: goesOn ? "auto" : "disabled" }];
  }
  // A model with a thinking switch is not shown its earlier thoughts.
  const showsThoughts = model.defaults.enable_thinking === null;
  const messages = [
    ...systemMessages(reply.system),
    ...history.flatMap((each) => messagesOf(each, showsThoughts)),
    ...messagesOf({ said, reply }, true).slice(0, goesOn ? 2 : 1),
  ];
  return ["chat/completions", { ...common, messages, continue_final_message: goesOn, truncation: "auto" }];
}

/** `history` is what the request held. */
export function addChunk(reply, chunk, history) {
  const [{ delta = {}, text, finish_reason } = {}] = chunk.choices;
  reply.content += delta.content ?? text ?? "";
  reply.reasoning += delta.reasoning_content ?? "";
  reply.calls.push(...(delta.tool_calls ?? []).map((call) => ({ type: call.type, function: call.function })));
  reply.end = finish_reason ?? reply.end;
  reply.tokens = chunk.usage?.total_tokens ?? 0;
  reply.dropped ||= Boolean(chunk.dropped_messages || chunk.dropped_characters);
  reply.history = history.slice((chunk.dropped_messages ?? 0) / 2).map(({ id }) => id);
}

export const systemMessages = (system) => (system.trim() ? [{ role: "system", content: system }] : []);

export function messagesOf({ said, reply }, withThoughts) {
  const answer = { role: "assistant", content: reply.content };
  if (withThoughts && reply.reasoning) answer.reasoning_content = reply.reasoning;
  if (reply.calls.length) answer.tool_calls = reply.calls;
  return [{ role: "user", content: said }, answer];
}
