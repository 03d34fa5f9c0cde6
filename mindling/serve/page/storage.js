// What the browser keeps between visits. A browser may forbid that or run out of room, and the page works on.

// The path tells apart servers that share one proxy.
const place = (name) => `mindling ${location.pathname} ${name}`;

export function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(place(name)));
  } catch {
    return null;
  }
}

/** Says whether it worked. */
export function keep(name, value) {
  try {
    localStorage.setItem(place(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function whenAnotherTabKeeps(name, listener) {
  addEventListener("storage", (event) => event.key === place(name) && listener());
}
