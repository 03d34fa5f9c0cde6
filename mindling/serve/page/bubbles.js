// Drawing one exchange. Its elements are updated in place, so that a button can be pressed while the reply grows.

import { canContinue, isBegun, textOf } from "./conversation.js";
import { copy, element, fromTemplate, setBoth, setText } from "./dom.js";

const WRITING = ["Writing…", "正在生成…"];
const EMPTY = ["The model wrote nothing.", "模型没有写出内容。"];
const DROPPED = ["The oldest part no longer fits the model's context.", "最早的内容已超出模型的上下文。"];
const ENDS = {
  length: ["Cut off at the length limit.", "已达到长度上限。"],
  stopped: ["Stopped.", "已停止。"],
  broken: ["Interrupted.", "已中断。"],
};

export function drawExchange(node, { said, reply, error }, { isLast, isWriting }) {
  const part = (name) => node.querySelector(`.${name}`);
  node.classList.toggle("writing", isWriting);
  setText(part("said"), said);
  part("said").hidden = !said;
  part("reply").hidden = !isBegun(reply);
  part("reply").setAttribute("aria-busy", isWriting); // A screen reader then reads the reply once, when it is whole.
  setText(part("thoughts"), reply.reasoning);
  part("thoughts").parentElement.hidden = !reply.reasoning;
  drawWords(part("words"), textOf(reply));

  const ending = isBegun(reply) ? ENDS[reply.end] : error ? undefined : (ENDS[reply.end] ?? EMPTY);
  setBoth(part("mark"), isWriting ? WRITING : ending);
  setBoth(part("dropped"), reply.dropped && isLast ? DROPPED : undefined);
  setBoth(part("error"), isLast || !isBegun(reply) ? error : undefined);
  part("continue").hidden = !canContinue(reply);
  part("edit").hidden = !error || isBegun(reply);
  part("actions").hidden = !isLast || isWriting || (part("continue").hidden && part("edit").hidden);
}

function drawWords(node, text) {
  const blocks = blocksOf(text);
  blocks.forEach(({ fence, language, lines }, index) => {
    let block = node.children[index];
    if (block?.className !== (fence ? "code" : "prose")) {
      const fresh = fence ? codeBlock() : element("div", { className: "prose", dir: "auto" });
      if (block) block.replaceWith(fresh);
      else node.append(fresh);
      block = fresh;
    }
    if (fence) setText(block.querySelector(".note"), language);
    setText(fence ? block.querySelector("code") : block, lines.join("\n"));
  });
  while (node.children.length > blocks.length) node.lastChild.remove();
}

function codeBlock() {
  const block = fromTemplate("code");
  block.querySelector("button").onclick = () => copy(block.querySelector("code").textContent);
  return block;
}

/** Prose and fenced code, in turn. As in Markdown, only a bare fence that is at least as long closes one. */
function blocksOf(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const [, fence, rest] = line.match(/^\s*(`{3,}|~{3,})([^`]*)$/) ?? [];
    const open = blocks.at(-1);
    if (fence && !open.fence) blocks.push({ fence, language: rest.trim(), lines: [] });
    else if (fence?.startsWith(open.fence) && !rest.trim()) blocks.push({ lines: [] });
    else open.lines.push(line);
  }
  return blocks.filter(({ fence, lines }) => fence || lines.some(Boolean));
}
