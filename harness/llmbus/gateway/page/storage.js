// The state that the page keeps for its tab. `previous` has the turns that New chat put aside, and
// `queue` is where the chosen model was last seen.
const kept = { key: "", model: "", queue: "", turns: [], draft: "", previous: [] };
try {
  Object.assign(kept, JSON.parse(sessionStorage.getItem("llmbus")));
} catch {
  // Storage is turned off, which `keep` reports once there is something to lose.
}

// When not everything fits, the earlier of these get the room.
const LARGE_PARTS = { turns: "the conversation", draft: "the draft", previous: "the previous chat" };

function store(state) {
  try {
    sessionStorage.setItem("llmbus", JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

// Stores as much of the state as the browser takes, and says what it does not.
function keep() {
  const lost = [];
  if (!store(kept)) {
    const state = { ...kept };
    for (const part in LARGE_PARTS) delete state[part];
    store(state);
    for (const [part, name] of Object.entries(LARGE_PARTS)) {
      if (store({ ...state, [part]: kept[part] })) state[part] = kept[part];
      else if (kept[part].length) lost.push(name);
    }
  }
  const warning = `The browser's storage is full or off. A reload would lose ${lost.join(" and ")}.`;
  setText($("unsaved"), lost.length ? warning : "");
}

let keepTimer = 0;

// Each call of `keep` writes the whole state, which is too much for every keystroke.
function keepSoon() {
  clearTimeout(keepTimer);
  keepTimer = setTimeout(keep, 500);
}

addEventListener("pagehide", keep);
document.addEventListener("visibilitychange", keep);
