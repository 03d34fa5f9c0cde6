// Getting in: the page asks the server which model it has, and asks the user for the key until that works.

import { explain, fetchModel, hasKey, useKey } from "./api.js";
import { openChat } from "./chat.js";
import { byId, setBoth } from "./dom.js";

async function connect() {
  let model;
  try {
    model = await fetchModel();
  } catch (error) {
    return showEntrance(error);
  }
  byId("entrance").hidden = true;
  byId("chat").hidden = false;
  openChat(model, showEntrance);
}

function showEntrance(error) {
  const needsKey = error.code === "invalid_api_key";
  byId("chat").hidden = true;
  byId("entrance").hidden = false;
  byId("key-needed").hidden = !needsKey;
  setBoth(byId("entrance-error"), needsKey && !hasKey() ? undefined : explain(error));
  byId("key").select();
}

/** The link that the server prints ends with its key, which then leaves the address bar. */
function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key === null) return false;
  useKey(key);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  if (!byId("key-needed").hidden) useKey(byId("key").value);
  connect();
};
// A link that differs only after the # does not load the page again.
addEventListener("hashchange", () => takeKeyFromLink() && connect());

takeKeyFromLink();
connect();
