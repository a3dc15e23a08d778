// The state that the page keeps for its tab. `previous` has the turns that New chat put aside, and
// `queue` is where the chosen model was last seen. `attached` has the draft's files.
const kept = { key: "", model: "", queue: "", turns: [], draft: "", attached: [], previous: [] };
// The `data:` URL of each file is stored apart, under the file's id, so that it is written once.
const FILE_PREFIX = "llmbus:file:", STORAGE_CHARACTERS = 5 * 2 ** 20;
const fileData = new Map(), storedFiles = new Set();
try {
  for (const id of Object.keys(sessionStorage).filter((key) => key.startsWith(FILE_PREFIX))) {
    fileData.set(id, sessionStorage.getItem(id));
    storedFiles.add(id);
  }
  Object.assign(kept, JSON.parse(sessionStorage.getItem("llmbus")));
} catch {
  // Storage is turned off, which `keep` reports once there is something to lose.
}

// When not everything fits, the earlier of these get the room, and the files get what is left.
const LARGE_PARTS = {
  turns: "the conversation", draft: "the draft", attached: "the draft's files", previous: "the previous chat",
};

const filesOf = (turn) => turn.files ?? [];
const store = (state) => storeText("llmbus", JSON.stringify(state));

function storeText(key, text) {
  try {
    sessionStorage.setItem(key, text);
    return true;
  } catch {
    return false;
  }
}

function unstoreFile(id) {
  if (storedFiles.delete(id)) sessionStorage.removeItem(id);
}

// Stores the files that fit, the latest first, and forgets any that has gone. Returns how many do not fit.
function keepFiles() {
  const ids = new Set([...[...kept.previous, ...kept.turns].flatMap(filesOf), ...kept.attached].map(({ id }) => id));
  for (const id of fileData.keys()) {
    if (ids.has(id)) continue;
    fileData.delete(id);
    unstoreFile(id);
  }
  for (const id of [...ids].reverse().filter((each) => fileData.has(each) && !storedFiles.has(each))) {
    const data = fileData.get(id);
    if (data.length < STORAGE_CHARACTERS && storeText(id, data)) storedFiles.add(id);
  }
  return fileData.size - storedFiles.size;
}

// Stores as much of the state as the browser takes, and says what it does not.
function keep() {
  const lost = [];
  if (!store(kept)) {
    storedFiles.forEach(unstoreFile);
    const state = { ...kept };
    for (const part in LARGE_PARTS) delete state[part];
    store(state);
    for (const [part, name] of Object.entries(LARGE_PARTS)) {
      if (store({ ...state, [part]: kept[part] })) state[part] = kept[part];
      else if (kept[part].length) lost.push(name);
    }
  }
  const lostFiles = keepFiles();
  if (lostFiles) lost.push(lostFiles === 1 ? "an attached file" : `${lostFiles} attached files`);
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
