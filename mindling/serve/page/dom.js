// Putting text on the page, and taking it away. Nothing here or elsewhere writes HTML, so text stays text.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

/** Only what is new is added, so that a selection survives while a reply grows. */
export function setText(node, text) {
  const old = node.textContent;
  if (node.firstChild && text.startsWith(old)) node.firstChild.appendData(text.slice(old.length));
  else node.textContent = text;
}

/** The same for nodes, each of which is a text or { tag, value, children }. */
export function setChildren(parent, wanted) {
  wanted.forEach((each, index) => {
    let node = parent.childNodes[index];
    if (node?.localName !== each.tag || !node) {
      const fresh = each.tag ? element(each.tag) : new Text();
      if (node) node.replaceWith(fresh);
      else parent.append(fresh);
      node = fresh;
    }
    if (each.value) node.value = each.value;
    if (each.tag) setChildren(node, each.children);
    else if (each.startsWith(node.data)) node.appendData(each.slice(node.length));
    else node.data = each;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** The Chinese is marked as such, so that a screen reader changes its voice. */
export function setBoth(node, [english, chinese] = []) {
  if (!english) node.replaceChildren();
  else if (node.textContent !== `${english} ${chinese}`) {
    node.replaceChildren(`${english} `, element("span", { lang: "zh", textContent: chinese }));
  }
}

export const notify = (both) => setBoth(byId("notice"), both);

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP to another machine, a browser offers only the older way.
    const focused = document.activeElement;
    const box = document.body.appendChild(element("textarea", { value: text, className: "clipboard" }));
    box.select();
    const isCopied = document.execCommand("copy");
    box.remove();
    focused?.focus();
    if (!isCopied) return notify(["The browser did not allow copying.", "浏览器不允许复制。"]);
  }
  notify(["Copied.", "已复制。"]);
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/jsonl" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
