// What the browser keeps between visits. A browser may forbid that or run out of room, and the page works on.

// The path tells apart servers that share one proxy.
const PREFIX = `mindling ${location.pathname} `;

/** All tabs share localStorage, and each has a sessionStorage of its own. */
export function recall(name, where = "localStorage") {
  try {
    return JSON.parse(window[where].getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Null forgets it. Says whether it worked. */
export function keep(name, value, where = "localStorage") {
  try {
    if (value === null) window[where].removeItem(PREFIX + name);
    else window[where].setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function namesBeginning(start) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + start));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}

/** `listener` is told the name. */
export function whenAnotherTabKeeps(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}
