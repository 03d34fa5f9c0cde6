// Getting in: the page asks the server which model it has, and asks the user for the key until that works.

import { explain, fetchModel, hasKey, offerKey } from "./api.js";
import { openChat } from "./chat.js";
import { byId, setBoth } from "./dom.js";

// The server may be started again with another model at any time, and the page has to follow.
const CHECK_MILLISECONDS = 5000;

async function connect() {
  let model;
  try {
    model = await fetchModel();
  } catch (error) {
    return showEntrance(error);
  }
  byId("entrance").hidden = true;
  byId("chat").hidden = false;
  openChat(model, checkServer);
  byId("draft").focus();
}

/** A server that is away is no reason to hide the chat. The key is asked for only once a message needs it. */
async function checkServer(failure) {
  if (failure?.code === "invalid_api_key") return connect();
  const model = await fetchModel().catch(() => null);
  if (model) openChat(model, checkServer);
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
  offerKey(key);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

function checkIfInView() {
  if (!document.hidden && !byId("chat").hidden) checkServer();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  if (!byId("key-needed").hidden) offerKey(byId("key").value);
  connect();
};
// A link that differs only after the # does not load the page again.
addEventListener("hashchange", () => takeKeyFromLink() && connect());
document.addEventListener("visibilitychange", checkIfInView);
setInterval(checkIfInView, CHECK_MILLISECONDS);

takeKeyFromLink();
connect();
