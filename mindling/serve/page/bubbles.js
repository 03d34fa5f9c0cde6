// Drawing one exchange. Its elements are updated in place, so that a button can be pressed while the reply grows.

import { callsOf, canContinue, isBegun, isOutOfRoom } from "./conversation.js";
import { copy, element, fromTemplate, setBoth, setChildren, setText } from "./dom.js";
import { blocksOf, proseOf } from "./markdown.js";

const WRITING = {
  here: ["Writing…", "正在生成…"],
  elsewhere: ["Writing in another tab…", "正在另一个标签页中生成…"],
};
const EMPTY = ["The model wrote nothing.", "模型没有写出内容。"];
const DROPPED = ["The oldest part no longer fits the model's context.", "最早的内容已超出模型的上下文。"];
const FULL = ["Cut off: the model's context is full. Send a new message.", "模型的上下文已满，请发送新消息。"];
const ENDS = {
  length: ["Cut off at the length limit.", "已达到长度上限。"],
  stopped: ["Stopped.", "已停止。"],
  broken: ["Interrupted.", "已中断。"],
};

/** `writer` is "here" or "elsewhere" while the reply is under way. */
export function drawExchange(node, model, { said, reply, error }, { isLast, writer }) {
  const part = (name) => node.querySelector(`.${name}`);
  node.classList.toggle("writing", Boolean(writer));
  setText(part("said"), said);
  part("said").hidden = !said;
  part("reply").hidden = !isBegun(reply);
  // A screen reader then reads the reply once, when it is whole.
  part("reply").setAttribute("aria-busy", Boolean(writer));
  setText(part("thoughts"), reply.reasoning);
  part("thoughts").parentElement.hidden = !reply.reasoning;
  drawWords(part("words"), model, reply);

  setBoth(part("mark"), WRITING[writer] ?? endingOf(model, reply, error));
  setBoth(part("dropped"), reply.dropped && isLast ? DROPPED : undefined);
  setBoth(part("error"), isLast || !isBegun(reply) ? error?.words : undefined);
  part("continue").hidden = !canContinue(model, reply);
  part("edit").hidden = !error || isBegun(reply);
  part("actions").hidden = !isLast || Boolean(writer) || (part("continue").hidden && part("edit").hidden);
}

function endingOf(model, reply, error) {
  if (!isBegun(reply)) return error ? undefined : (ENDS[reply.end] ?? EMPTY);
  return ENDS[reply.end] && isOutOfRoom(model, reply) ? FULL : ENDS[reply.end];
}

function drawWords(node, model, reply) {
  const calls = callsOf(reply).map((call) => ({ fence: true, language: "Tool call 工具调用", lines: [call] }));
  const blocks = [...blocksOf(reply.content), ...calls];
  blocks.forEach(({ fence, language, lines }, index) => {
    let block = node.children[index];
    if (block?.className !== (fence ? "code" : "prose")) {
      const fresh = fence ? codeBlock() : element("div", { className: "prose", dir: "auto" });
      if (block) block.replaceWith(fresh);
      else node.append(fresh);
      block = fresh;
    }
    if (fence) {
      setText(block.querySelector(".note"), language);
      setText(block.querySelector("code"), lines.join("\n"));
    } else {
      // A base model's text may be of any kind, so its stars and dashes stay.
      setChildren(block, model.chat ? proseOf(lines) : [lines.join("\n")]);
    }
  });
  while (node.children.length > blocks.length) node.lastChild.remove();
}

function codeBlock() {
  const block = fromTemplate("code");
  block.querySelector("button").onclick = () => copy(block.querySelector("code").textContent);
  return block;
}
