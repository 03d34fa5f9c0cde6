// The controls under the message box. Each has the name of its key in a request.

import { byId, fromTemplate, setBoth } from "./dom.js";

export const defaultsOf = (model) => ({ system: "", ...model.defaults });

/** `changed` is told the name and the value of what the user changes. */
export function buildSettings(model, changed) {
  const { temperature, top_p, repetition_penalty: penalty } = model.defaults;
  // Each range holds the server's default, however unusual that is.
  const sliders = [
    ["temperature", ["Temperature", "温度"], 0, Math.max(2, temperature), 0.05],
    ["top_p", ["Top-p", "核采样"], Math.min(0.05, top_p), 1, 0.05],
    ["repetition_penalty", ["Repetition penalty", "重复惩罚"], Math.min(1, penalty), Math.max(2, penalty), 0.05],
    ["max_tokens", ["Longest reply", "最大长度"], 1, model.context, 1],
  ];
  byId("sliders").replaceChildren(...sliders.map((each) => slider(...each, changed)));
  byId("thinking").hidden = model.defaults.enable_thinking === null;
  byId("enable_thinking").onchange = ({ target }) => changed(target.id, target.checked);
  byId("system").oninput = ({ target }) => changed(target.id, target.value);
}

export function showSettings({ system, enable_thinking, ...numbers }) {
  byId("system").value = system;
  byId("enable_thinking").checked = enable_thinking;
  for (const [name, value] of Object.entries(numbers)) byId(name).value = byId(name).nextSibling.value = value;
}

function slider(name, words, min, max, step, changed) {
  const row = fromTemplate("slider");
  const [label, number, range] = row.children;
  setBoth(label, words);
  label.htmlFor = name;
  Object.assign(number, { id: name, min, max });
  Object.assign(range, { min, max, step, ariaLabel: words.join(" ") });

  function take(typed) {
    const wanted = Number(typed || range.value);
    const value = Math.min(max, Math.max(min, step === 1 ? Math.round(wanted) : wanted));
    range.value = value;
    changed(name, value);
    return value;
  }
  range.oninput = () => (number.value = take(range.value));
  // What is typed is corrected only once it is complete.
  number.oninput = () => take(number.value);
  number.onchange = () => (number.value = take(number.value));
  return row;
}
