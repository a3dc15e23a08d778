// The page's calls to the gateway, and the form that asks for its API key.

// The focus moves only on arrival. Later it would send the rest of a message to the wrong field.
function askForKey(why) {
  const isArriving = $("lock").hidden && !lastSeen && !$("text").value;
  setText($("why"), why);
  $("lock").hidden = false;
  if (isArriving) $("key").focus();
}

// Likewise, someone who is still typing a key must not go on in the message.
function acceptKey() {
  if (document.activeElement === $("key") && $("key").value.trim() === kept.key) $("text").focus();
  $("lock").hidden = true;
}

$("lock").onsubmit = (event) => {
  event.preventDefault();
  kept.key = $("key").value.trim();
  $("key").focus();
  keep();
  refresh();
};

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
