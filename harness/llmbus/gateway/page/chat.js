// The conversation. A turn is { question, files, answer, reasoning, note, state }, where the state
// is running, done, stopped or failed.
const LEFT = "The page was reloaded or left.", QUIET_MS = 3000;
let running = null; // This describes the request under way. `answerTurn` lists its fields.

const isAnswered = (turn) => /\S/.test(turn.answer);

// Returns the messages for the model, which match what the page shows. An earlier question without
// an answer is left out, and `finish` has marked it so. `notes` is told of any file that is left out.
function messagesFor(turn, notes) {
  const earlier = kept.turns.slice(0, kept.turns.indexOf(turn)).filter(isAnswered);
  const sent = filesToSend([...earlier, turn].flatMap(filesOf), notes);
  const asking = (each) => {
    const parts = filesOf(each).filter((file) => sent.has(file)).map(filePart);
    const words = each.question ? [{ type: "text", text: each.question }] : [];
    return { role: "user", content: parts.length ? [...parts, ...words] : each.question };
  };
  return [...earlier.flatMap((each) => [asking(each), { role: "assistant", content: each.answer }]), asking(turn)];
}

function finish(turn, state, why) {
  const outcome = !isAnswered(turn) ? "Not answered. " : state === "failed" ? "Cut off. " : "";
  Object.assign(turn, { state, note: outcome + why });
}

function setRunning(request) {
  running = request;
  if (!request && document.activeElement === $("stop")) $("text").focus();
  $("stop").hidden = !request;
  $("send").ariaDisabled = Boolean(request);
}

const stopAnswer = () => running?.controller.abort();

// Says why a stream has gone quiet. `queues` is null if the gateway did not give its status.
function explainWait(queues) {
  if (!running || performance.now() - running.heardAt < QUIET_MS) return;
  const { turn, view } = running;
  const own = queues?.find(({ queue }) => queue === (running.queue || kept.queue));
  if (!queues) turn.note = "Waiting for the gateway.";
  else if (own?.workers.length) turn.note = "Waiting for the worker.";
  else if (own?.on_demand) turn.note = `The model is ${own.on_demand.state}.`;
  else turn.note = "Waiting for a worker. None serves this model now.";
  view.drawSoon();
}

// Streams the answer into the turn, and returns the note for its end.
async function readAnswer(request) {
  const { turn, view, controller } = request, began = performance.now(), notes = [];
  const body = JSON.stringify({
    model: kept.model, messages: messagesFor(turn, notes), stream: true, stream_options: { include_usage: true },
    truncate: "oldest", // A long chat goes on, and the note says that its start is gone.
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: controller.signal });
  let answer = "", reasoning = ""; // What an earlier try wrote stays until this one has begun.
  for await (const { choices: [choice], usage, model, truncated, warnings } of events(response)) {
    answer += choice?.delta.content ?? "";
    reasoning += choice?.delta.reasoning ?? "";
    Object.assign(turn, { answer, reasoning, note: reasoning && !answer ? "Thinking" : "" });
    Object.assign(request, { heardAt: performance.now(), isLeaving: false });
    if (choice?.finish_reason === "length") notes.push("The answer reached its length limit.");
    if (usage) {
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      notes.unshift(`${model}, ${counted(usage.completion_tokens, "token")} in ${seconds} s.`);
      if (truncated) notes.push("The model no longer sees the start of this chat, which is too long.");
      notes.push(...(warnings ?? []).map(sentence));
    }
    view.drawSoon();
  }
  return notes.join(" ");
}

async function answerTurn(turn, view) {
  const request = {
    turn, view, queue: kept.queue, controller: new AbortController(), heardAt: performance.now(), isLeaving: false,
  };
  Object.assign(turn, { state: "running", note: "Waiting" });
  setRunning(request);
  setText($("notice"), "");
  view.draw();
  keep();
  try {
    finish(turn, "done", await readAnswer(request));
  } catch (error) {
    if (error.name === "AbortError") finish(turn, "stopped", "Stopped.");
    else finish(turn, "failed", request.isLeaving ? LEFT : error.message);
  }
  setRunning(null);
  view.draw();
  keep();
}

// A browser breaks the stream as it leaves, which looks just like a gateway that has gone.
for (const name of ["beforeunload", "pagehide"]) {
  addEventListener(name, () => { if (running) running.isLeaving = true; });
}

// Returns whether a question can go now. If the key is what is missing, its field gets the focus.
function mayAsk() {
  $($("lock").hidden ? "text" : "key").focus();
  return !running && $("lock").hidden;
}

// Shows these turns, and puts the present ones aside for Undo.
function switchChat(turns) {
  stopAnswer();
  [kept.turns, kept.previous] = [turns, kept.turns];
  keep();
  showChat();
}

function showChat() {
  showLog();
  $("undo").hidden = !kept.previous.length;
  $("text").focus();
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  if (filesBeingRead) return void filesBeingRead.then(() => $("form").requestSubmit());
  const files = kept.attached, question = $("text").value.replace(/^\s*\n/, "").trimEnd(); // code keeps its first indent
  if (!mayAsk() || !(question || files.length)) return;
  if (!files.every(canRead)) {
    setText($("notice"), `${kept.model} cannot see images. Remove them, or choose a model that can.`);
    return;
  }
  if (new Blob([JSON.stringify(question)]).size > MAX_MESSAGE_BYTES) {
    setText($("notice"), `The message is over ${MAX_MESSAGE_BYTES / 2 ** 20} MiB, the gateway's limit. Shorten it.`);
    return;
  }
  const turn = { question, files, answer: "", reasoning: "", note: "", state: "running" };
  $("text").value = kept.draft = "";
  kept.turns.push(turn);
  setAttached([]);
  answerTurn(turn, showTurn(turn));
  goToEnd();
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("text").oninput = () => {
  kept.draft = $("text").value;
  keepSoon();
};
$("stop").onclick = stopAnswer;
document.onkeydown = (event) => { if (event.key === "Escape" && !event.isComposing) stopAnswer(); };
$("reset").onclick = () => (kept.turns.length ? switchChat([]) : $("text").focus());
$("undo").onclick = () => switchChat(kept.previous);

for (const turn of [...kept.turns, ...kept.previous]) {
  if (turn.state === "running") finish(turn, "failed", LEFT);
}
$("text").value = kept.draft;
setAttached(kept.attached.filter(({ id }) => fileData.has(id)));
showChat();
