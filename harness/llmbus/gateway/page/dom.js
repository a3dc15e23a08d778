// Makes nodes, and brings those on the page up to date without disturbing the reader's selection.
const $ = (id) => document.getElementById(id);

// `append` makes a text node of a string, so nothing from a model or a worker becomes markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Makes the children of `parent`, from the index `start` on, equal to `wanted`. Only what differs
// is touched, since a selection ends with the node or the characters that it is in.
function patch(parent, wanted, start = 0) {
  let node = parent.childNodes[start];
  for (const fresh of wanted) {
    const next = node?.nextSibling;
    if (!node) parent.append(fresh);
    else if (!node.isEqualNode(fresh)) patchNode(node, fresh);
    node = next;
  }
  while (node?.nextSibling) node.nextSibling.remove();
  node?.remove();
}

function patchNode(node, fresh) {
  if (node instanceof Text && fresh instanceof Text) {
    const before = node.data, after = fresh.data;
    let same = 0;
    while (same < before.length && before[same] === after[same]) same++;
    node.replaceData(same, before.length - same, after.slice(same));
  } else if (node.cloneNode().isEqualNode(fresh.cloneNode())) {
    patch(node, [...fresh.childNodes]);
  } else {
    node.replaceWith(fresh);
  }
}

const setText = (parent, text) => patch(parent, text ? [new Text(text)] : []);
