// The server's /v1, called as any other client calls it. Addresses are relative, so a proxy may add a prefix.

import { keep, recall } from "./storage.js";

let key = recall("key") ?? ""; // The last one that has worked.
let offered = ""; // From a link or the keyboard. It may be old or mistyped, so it replaces nothing until it works.

export const hasKey = () => Boolean(key || offered);
export const offerKey = (given) => (offered = given.trim());

class Refusal extends Error {
  constructor({ message, code }, status) {
    super(message);
    this.code = code;
    this.isAboutTheRequest = status === 400 || status === 413;
  }
}

const IN_CHINESE = {
  context_length_exceeded: "内容太长，模型的上下文放不下。请缩短消息或系统提示词，或者发送新消息。",
  request_too_large: "消息太长，请缩短后再发送。",
  queue_full: "服务器正忙，请稍后重试。",
  invalid_api_key: "密钥不对。",
  other_model: "服务器已换成另一个模型。",
  foreign_origin: "服务器不接受来自此网址的请求。请在启动时加上 --allow_origin。",
};

/** What went wrong, in both languages. */
export function explain(error) {
  if (error instanceof Refusal) return [error.message, IN_CHINESE[error.code] ?? "服务器未能完成这个请求。"];
  return ["The connection to the server was lost. Try again when it is back.", "与服务器的连接已断开，恢复后请重试。"];
}

async function call(route, key, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and a key may be Chinese.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(`v1/${route}`, { method: body ? "POST" : "GET", headers, body, signal });
  if (response.ok) return response;
  // A proxy answers in its own way.
  const answer = await response.json().catch(() => null);
  const error = answer?.error?.message ? answer.error : { message: `The server answered ${response.status}.` };
  throw new Refusal(error, response.status);
}

/** It tries each key that the page knows of, such as one that another tab has been given, and keeps the right one. */
export async function fetchModel() {
  let refusal;
  for (const candidate of new Set([key, recall("key") ?? key, offered || key])) {
    try {
      const [{ id, mindling }] = (await (await call("models", candidate)).json()).data;
      if (candidate !== key) keep("key", (key = candidate));
      return { name: id, ...mindling };
    } catch (error) {
      if (error.code !== "invalid_api_key") throw error;
      refusal = error;
    }
  }
  throw refusal;
}

/** The chunks of one reply. They are server-sent events: each is `data: JSON`, and then an empty line. */
export async function* chunks(route, request, model, signal) {
  const response = await call(route, key, JSON.stringify({ ...request, stream: true }), signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error);
      if (chunk.system_fingerprint !== model.fingerprint) {
        throw new Refusal({ message: "The server now has another model.", code: "other_model" });
      }
      yield chunk;
    }
  }
  throw new Error("The stream ended before the reply did.");
}
