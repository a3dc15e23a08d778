// The conversation. A turn is { question, answer, reasoning, note, state }, where the state is
// running, done, stopped or failed.
let running = null; // This is the AbortController of the reply under way.

// Code between fences, or indented after an empty line, gets a block. All of it stays text.
const CODE = /^ *(```+) *[\w+#.-]* *\n([^]*?)(?:^ *\1 *$|(?![^]))|(?<=(?<![^])|\n\n)((?:(?: {4}|\t).*\n*)+)/gm;

function formatted(text) {
  const parts = [];
  const addProse = (prose) => {
    const pieces = prose.replace(/^\n+|(?<!\n)\n+$/g, "").split(/`([^`\n]+)`/);
    if (prose.trim()) parts.push(element("p", "", ...pieces.map((each, i) => (i % 2 ? element("code", "", each) : each))));
  };
  let end = 0;
  for (const found of text.matchAll(CODE)) {
    addProse(text.slice(end, found.index));
    parts.push(element("pre", "", (found[2] ?? found[3]).trimEnd()));
    end = found.index + found[0].length;
  }
  addProse(text.slice(end));
  return parts;
}

// Returns the messages for the model, which match what the page shows. An earlier question that
// failed with no answer is left out, and the page marks it as not answered.
function messagesUpTo(last) {
  const counts = (turn) => turn === last || turn.answer || turn.state !== "failed";
  return kept.turns.filter(counts).flatMap(({ question, answer }) => [
    { role: "user", content: question },
    ...(answer ? [{ role: "assistant", content: answer }] : []),
  ]);
}

// Adds the turn to the log, and returns a function that redraws it.
function showTurn(turn) {
  const thoughts = element("p", ""), answer = element("div", "answer"), note = element("small", "");
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), thoughts);
  const again = element("button", "again", "Send again");
  const shown = element("article", "", element("div", "question", ...formatted(turn.question)), reasoning, answer, note, again);
  again.onclick = () => {
    if (running) return;
    if (!turn.answer) { // The failed turn has no answer, so removing it loses nothing.
      kept.turns.splice(kept.turns.indexOf(turn), 1);
      shown.remove();
    }
    send(turn.question);
  };
  $("log").append(shown);
  const update = () => {
    const log = $("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    shown.ariaBusy = turn.state === "running";
    reasoning.hidden = !turn.reasoning;
    thoughts.textContent = turn.reasoning;
    answer.replaceChildren(...formatted(turn.answer));
    note.textContent = turn.note;
    note.className = turn.state === "failed" ? "error" : "";
    again.hidden = turn.state !== "failed";
    if (atEnd) log.scrollTop = log.scrollHeight; // unless the reader has scrolled up
  };
  update();
  $("log").scrollTop = $("log").scrollHeight;
  return update;
}

function fail(turn, why) {
  Object.assign(turn, { state: "failed", note: turn.answer ? `Cut off. ${why}` : `Not answered. ${why}` });
}

function setRunning(controller) {
  running = controller;
  if (!controller && document.activeElement === $("stop")) $("text").focus();
  $("stop").hidden = !controller;
  $("send").ariaDisabled = Boolean(controller);
}

async function send(question) {
  const turn = { question, answer: "", reasoning: "", note: "Waiting", state: "running" };
  const began = performance.now(), notices = [];
  kept.turns.push(turn);
  keep();
  setRunning(new AbortController());
  $("text").focus();
  const update = showTurn(turn);
  let frame = 0;
  try {
    const body = JSON.stringify({
      model: kept.model, messages: messagesUpTo(turn), stream: true, stream_options: { include_usage: true },
      truncate: "oldest", // A long chat goes on, and the note says that its start is gone.
    });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices: [choice], usage, model, truncated, warnings } of events(response)) {
      turn.answer += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning ?? "";
      turn.note = turn.reasoning && !turn.answer ? "Thinking" : "";
      if (choice?.finish_reason === "length") notices.push("The answer reached its length limit.");
      if (usage) {
        const seconds = ((performance.now() - began) / 1000).toFixed(1);
        if (truncated) notices.push("The model no longer sees the start of this chat, which is too long.");
        notices.push(...(warnings ?? []).map(sentence));
        turn.note = [`${model}, ${counted(usage.completion_tokens, "token")} in ${seconds} s.`, ...notices].join(" ");
      }
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(update);
    }
    turn.state = "done";
  } catch (error) {
    if (error.name === "AbortError") Object.assign(turn, { state: "stopped", note: "Stopped." });
    else fail(turn, error.message);
  }
  setRunning(null);
  update();
  keep();
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  const question = $("text").value.replace(/^\s*\n/, "").trimEnd(); // code keeps its first indent
  $($("lock").hidden ? "text" : "key").focus();
  if (running || !question || !$("lock").hidden) return;
  $("text").value = kept.draft = "";
  send(question);
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("text").oninput = () => { kept.draft = $("text").value; };
$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => { if (event.key === "Escape" && !event.isComposing) running?.abort(); };
$("reset").onclick = () => {
  running?.abort();
  kept.turns = [];
  keep();
  $("log").replaceChildren();
  $("text").focus();
};
addEventListener("pagehide", keep);
document.addEventListener("visibilitychange", keep);

for (const turn of kept.turns) {
  if (turn.state === "running") fail(turn, "The page was reloaded.");
  showTurn(turn);
}
$("text").value = kept.draft;
$("text").focus();
