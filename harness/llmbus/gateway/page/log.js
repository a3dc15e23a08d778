// Draws the turns, and keeps the end of the log in view unless the reader is busy further up.
const LEAST_PAUSE_MS = 30, PAUSE_PER_DRAW = 9;
let isFollowing = true, lastTop = 0;

// Only a move of the log counts. Its distance from the end also grows when its box shrinks.
function noticeScrolling() {
  const { scrollTop, scrollHeight, clientHeight } = $("log");
  const gap = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop && gap > 2) isFollowing = false;
  if (scrollTop > lastTop && gap < 40) isFollowing = true;
  lastTop = scrollTop;
}

function follow() {
  noticeScrolling(); // The event for the reader's last move may still be on its way.
  if (isFollowing) goToEnd();
}

function goToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
  lastTop = $("log").scrollTop;
  isFollowing = true;
}

$("log").onscroll = noticeScrolling;
new ResizeObserver(follow).observe($("log"));
document.onselectionchange = () => {
  const { isCollapsed, anchorNode } = getSelection();
  if (!isCollapsed && $("log").contains(anchorNode)) isFollowing = false;
};

// Adds the turn to the log. Returns `draw`, which redraws it now, and `drawSoon` for a stream.
function showTurn(turn) {
  const thoughts = element("p", ""), answer = element("div", "answer"), note = element("small", "");
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), thoughts);
  const again = element("button", "again", "Send again");
  const question = element("div", "question", questionNodes(turn.question));
  question.hidden = !turn.question;
  const files = element("div", "files", ...filesOf(turn).map(fileNode));
  const shown = element("article", "", files, question, reasoning, answer, note, again);
  const showAnswer = markdownView(answer);
  let timer = 0, pause = LEAST_PAUSE_MS;

  function draw() {
    const began = performance.now(), isRunning = turn.state === "running";
    clearTimeout(timer);
    timer = 0;
    shown.ariaBusy = isRunning;
    reasoning.hidden = !turn.reasoning;
    setText(thoughts, turn.reasoning);
    showAnswer(turn.answer, isRunning);
    setText(note, turn.note);
    note.className = turn.state === "failed" ? "error" : "";
    again.hidden = isRunning || (turn.state === "done" && isAnswered(turn));
    if (shown.isConnected) follow();
    // One huge block is costly however little of it is new, so it is drawn less often.
    pause = Math.max(LEAST_PAUSE_MS, PAUSE_PER_DRAW * (performance.now() - began));
  }

  const view = { draw, drawSoon: () => { timer ||= setTimeout(draw, pause); } };
  again.onclick = () => { if (mayAsk()) answerTurn(turn, view); };
  draw();
  $("log").append(shown);
  return view;
}

function showLog() {
  $("log").replaceChildren();
  kept.turns.forEach(showTurn);
  goToEnd();
}
