// The little Markdown that chat models write. It becomes nodes, each a text or { tag, children }, and never HTML.
// Links and pictures stay as they were written, so a reply cannot make the browser fetch anything.

const FENCE = /^\s*(`{3,}|~{3,})([^`]*)$/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)]) +(\S.*)$/;
const HEADING = /^#{1,6} +(\S.*)$/;
// One star or underscore beside a letter or a digit is no emphasis, as in 2*3*4 or snake_case_name.
const INLINE = new RegExp(
  [
    /`(?<code>[^`]+)`/,
    /\*\*\*(?<both>[^\s*](?:[^*]*[^\s*])?)\*\*\*/,
    /(?<![\w)])\*\*(?<bold>[^\s*](?:.{0,1000}?\S)??)\*\*(?!\*)/,
    /(?<![\w)*])\*(?<italic>[^\s*](?:(?:[^*]|\*\*[^*]+\*\*)*[^\s*])?)\*(?![\w*])/,
    /(?<!\w)_(?<underscored>[^\s_](?:[^_]*[^\s_])?)_(?!\w)/,
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);

/** Prose and fenced code, in turn. Only a bare fence that is at least as long closes one. */
export function blocksOf(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const [, fence, rest] = line.match(FENCE) ?? [];
    const open = blocks.at(-1);
    if (fence && !open.fence) blocks.push({ fence, language: rest.trim(), lines: [] });
    else if (fence?.startsWith(open.fence) && !rest.trim()) blocks.push({ lines: [] });
    else open.lines.push(line);
  }
  return blocks.filter(({ fence, lines }) => fence || lines.some(Boolean));
}

/** Lists, and between them the lines as they were broken. */
export function proseOf(lines) {
  const nodes = [];
  let at = 0;
  while (at < lines.length) {
    const item = lines[at].match(ITEM);
    if (item) {
      const end = endOfItem(lines, at, item[1].length);
      addItem(nodes, item, lines.slice(at + 1, end));
      at = end;
    } else {
      addLine(nodes, lines[at]);
      at++;
    }
  }
  return nodes;
}

/** An item goes on over the lines that are indented further. */
function endOfItem(lines, start, indent) {
  let end = start + 1;
  while (end < lines.length && (!lines[end].trim() || lines[end].search(/\S/) > indent)) end++;
  return end;
}

function addItem(nodes, [, , number, first], more) {
  const tag = number ? "ol" : "ul";
  if (nodes.at(-1)?.tag !== tag) nodes.push({ tag, children: [] });
  const lines = more.filter((line) => line.trim());
  const indent = Math.min(...lines.map((line) => line.search(/\S/)));
  const children = [{ tag: "p", children: inlineOf(first) }, ...proseOf(lines.map((line) => line.slice(indent)))];
  // An item keeps the number that the model wrote, even a wrong one.
  nodes.at(-1).children.push({ tag: "li", value: number, children });
}

function addLine(nodes, line) {
  if (nodes.at(-1)?.tag === "p") nodes.at(-1).children.push("\n");
  else nodes.push({ tag: "p", children: [] });
  const heading = line.match(HEADING);
  const parts = heading ? [{ tag: "strong", children: inlineOf(heading[1]) }] : inlineOf(line);
  nodes.at(-1).children.push(...parts);
}

function inlineOf(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, match.index), marked(match.groups));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)].filter(Boolean);
}

function marked({ code, both, bold, italic, underscored }) {
  if (code) return { tag: "code", children: [code] };
  if (both) return { tag: "strong", children: [{ tag: "em", children: inlineOf(both) }] };
  if (bold) return { tag: "strong", children: inlineOf(bold) };
  return { tag: "em", children: inlineOf(italic ?? underscored) };
}
