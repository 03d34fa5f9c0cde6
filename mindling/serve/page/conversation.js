// The conversation as data, and as the API's requests. The server remembers nothing, so each request holds it all.
//
// An exchange is { said, reply, error }. A reply's `end` is the API's finish_reason, or "stopped" if the user ended
// it, or "broken" from its start until one of those is known.

// The server takes 1 MiB. Turns further back than this are far outside a model's context.
const MOST_HISTORY_BYTES = 500_000;

export const newReply = () => ({ content: "", reasoning: "", calls: [], end: "broken", dropped: false });
export const isBegun = (reply) => Boolean(reply.content || reply.reasoning || reply.calls.length);
export const isFinished = (reply) => reply.end === "stop" || reply.end === "tool_calls";
export const canContinue = (reply) => isBegun(reply) && !isFinished(reply) && !reply.calls.length;

/** The words and the calls, without the thoughts. */
export function textOf(reply) {
  const calls = reply.calls.map((call) => `${call.function.name}(${call.function.arguments})`);
  return [reply.content, ...calls].filter(Boolean).join("\n");
}

export function addChunk(reply, chunk) {
  const [{ delta = {}, text, finish_reason }] = chunk.choices;
  reply.content += delta.content ?? text ?? "";
  reply.reasoning += delta.reasoning_content ?? "";
  reply.calls.push(...(delta.tool_calls ?? []).map((call) => ({ type: call.type, function: call.function })));
  reply.end = finish_reason ?? reply.end;
  reply.dropped ||= Boolean(chunk.dropped_messages || chunk.dropped_characters);
}

/** The route and the body that ask for the last exchange's reply, or for the rest of it if it has begun. */
export function requestFor(model, exchanges, { system, ...sampling }) {
  const { said, reply } = exchanges.at(-1);
  const goesOn = isBegun(reply);
  if (!model.chat) {
    const prompt = goesOn ? said + reply.content : said;
    return ["completions", { ...sampling, prompt, truncation: goesOn ? "auto" : "disabled" }];
  }
  // A model with a thinking switch is not shown its earlier thoughts.
  const showsThoughts = model.defaults.enable_thinking === null;
  const history = newest(answered(exchanges.slice(0, -1))).flatMap((each) => messagesOf(each, showsThoughts));
  const last = messagesOf({ said, reply }, true).slice(0, goesOn ? 2 : 1);
  const messages = [...systemMessages(system), ...history, ...last];
  return ["chat/completions", { ...sampling, messages, continue_final_message: goesOn, truncation: "auto" }];
}

/** As a file that `mindling sft`, or for a base model `mindling pretrain`, can train on. */
export function asJsonl(model, exchanges, system) {
  const messages = [...systemMessages(system), ...answered(exchanges).flatMap((each) => messagesOf(each, true))];
  const rows = model.chat ? [{ messages }] : exchanges.map(({ said, reply }) => ({ text: said + reply.content }));
  return rows.map((row) => `${JSON.stringify(row)}\n`).join("");
}

export function asText(model, exchanges) {
  const spoken = ({ said, reply }) => `You 你: ${said}\n\n${model.name}: ${textOf(reply)}`;
  return exchanges.map(model.chat ? spoken : ({ said, reply }) => said + reply.content).join("\n\n");
}

// A message that was refused stays on the page, but must not spoil every later request.
const answered = (exchanges) => exchanges.filter(({ reply }) => textOf(reply) || isFinished(reply));
const systemMessages = (system) => (system.trim() ? [{ role: "system", content: system }] : []);

function messagesOf({ said, reply }, withThoughts) {
  const answer = { role: "assistant", content: reply.content };
  if (withThoughts && reply.reasoning) answer.reasoning_content = reply.reasoning;
  if (reply.calls.length) answer.tool_calls = reply.calls;
  return [{ role: "user", content: said }, answer];
}

function newest(exchanges) {
  let bytes = 0;
  const isTooMuch = (each) => (bytes += new TextEncoder().encode(JSON.stringify(each)).length) > MOST_HISTORY_BYTES;
  return exchanges.slice(exchanges.findLastIndex(isTooMuch) + 1);
}
