// Shows Markdown. markdown-it only parses: the nodes are made here from its tokens, so no text is
// ever read as HTML, and no element is made that would fetch anything.

// A definition such as `[1]: value` stays text. It would vanish, and change blocks that are settled.
const ANSWERS = markdownit({ html: false, linkify: true }).disable("reference");
ANSWERS.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// A question is shown as it was typed, apart from its code.
const QUESTIONS = markdownit("zero").enable(["code", "fence", "backticks"]);

function link(href, ...children) {
  return Object.assign(element("a", "", ...children), { href, target: "_blank", rel: "noreferrer" });
}

function containerFor(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const made = element(token.tag, "");
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  if (token.attrGet("style")) made.style.textAlign = token.attrGet("style").split(":")[1];
  return made;
}

function leafFor(token) {
  switch (token.type) {
    case "inline": return nodesOf(token.children);
    case "fence": case "code_block": return element("pre", "", token.content.replace(/\n$/, ""));
    case "code_inline": return element("code", "", token.content);
    case "image": return link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`);
    case "softbreak": case "hardbreak": return "\n";
    case "hr": return element("hr", "");
    default: return token.content;
  }
}

// Even the items of a tight list get paragraphs, or a later blank line would rebuild them all.
function nodesOf(tokens) {
  const root = new DocumentFragment();
  let parent = root;
  for (const token of tokens) {
    if (token.nesting > 0) parent = parent.appendChild(containerFor(token));
    else if (token.nesting < 0) parent = parent.parentNode;
    else parent.append(leafFor(token));
  }
  return root;
}

const questionNodes = (text) => nodesOf(QUESTIONS.parse(text, {}));

// Leaves out a last line that has only marks so far. The `-` that begins a list would otherwise
// make a heading of the paragraph above it for a moment.
function withoutLoneMarks(text) {
  const start = text.lastIndexOf("\n") + 1;
  return /^[-=`~>\s]*$/.test(text.slice(start)) ? text.slice(0, start) : text;
}

// Returns a function that shows a growing text in `box`. It parses only the last two blocks again:
// the last may still join the one before it, as `2` does when it becomes `2.` under a list.
function markdownView(box) {
  let settled = "", settledBlocks = 0;
  return (text, isGrowing) => {
    if (!text.startsWith(settled)) [settled, settledBlocks] = ["", 0];
    const rest = text.slice(settled.length);
    const tokens = ANSWERS.parse(isGrowing ? withoutLoneMarks(rest) : rest, {});
    patch(box, [...nodesOf(tokens).childNodes], settledBlocks);
    const blocks = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
    if (blocks.length > 2) {
      const [line] = blocks.at(-2).map;
      settled += rest.split(/(?<=\n|\r(?!\n))/, line).join("");
      settledBlocks += blocks.length - 2;
    }
  };
}
