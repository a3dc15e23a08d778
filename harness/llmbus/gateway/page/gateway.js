// The state that the page keeps for its tab, and its calls to the gateway. __init__.py joins this
// file, workers.js and chat.js into one script, in that order.
"use strict";
const $ = (id) => document.getElementById(id);

// `append` makes a text node of a string, so nothing from a model or a worker becomes markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const kept = { turns: [], draft: "", key: "", model: "" };
try {
  Object.assign(kept, JSON.parse(sessionStorage.getItem("llmbus")));
} catch {
  // Storage is turned off. The page works all the same, until a reload.
}

function keep() {
  try {
    sessionStorage.setItem("llmbus", JSON.stringify(kept));
  } catch {
    // Storage is off, or full.
  }
}

function askForKey(why) {
  const wasHidden = $("lock").hidden;
  if ($("why").textContent !== why) $("why").textContent = why;
  $("lock").hidden = false;
  if (wasHidden) $("key").focus();
}

// Fetches a path of the gateway with the API key. Its errors have messages that can be shown as
// they are.
async function call(path, options = {}) {
  const key = kept.key, headers = { "content-type": "application/json" };
  // A header is bytes, and the gateway reads them as UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    const why = key ? "The gateway refused that API key." : "The gateway needs its API key.";
    if (key === kept.key) askForKey(why);
    throw new Error(why);
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ? sentence(error.message) : `The gateway answered ${response.status}.`);
}

function unreachable(error) {
  if (error.name === "AbortError") throw error;
  throw new Error("The gateway cannot be reached.");
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Error("The gateway closed the connection early.");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data: "))) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(sentence(event.error.message));
      yield event;
    }
  }
}
