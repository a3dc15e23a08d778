// Polls the gateway, and shows the workers and their backlog.
const PATIENCE_MS = 3000;
let lastSeen = null;

const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

function showWorker(worker) {
  const most = worker.limits.max_batch ?? 1;
  const load = Object.assign(element("progress", ""), { max: most, value: worker.running, ariaLabel: "Load" });
  return element("div", "worker", worker.model,
    element("small", "", `${worker.name} · ${worker.backend}`), load,
    element("small", "", `${worker.running} of ${most} running · ${worker.served} served`));
}

function showQueue(queue) {
  const figures = { workers: queue.workers.length, running: queue.running, waiting: queue.waiting };
  if (queue.dead) figures.dead = queue.dead;
  const shown = Object.entries(figures).map(
    ([name, count]) => element("div", name, count.toLocaleString(), element("small", "", name)));
  const listed = queue.on_demand;
  const absence = listed ? `${listed.names[0]} is ${listed.state}.` : "No worker serves this queue.";
  return element("section", "", element("h2", "", `Queue ${queue.queue}`), element("div", "figures", ...shown),
    ...(queue.workers.length ? queue.workers.map(showWorker) : [element("p", "", absence)]));
}

function summarise(text, { stale }) {
  setText($("summary"), text);
  $("summary").className = stale ? "error" : "";
  $("queues").className = stale ? "stale" : "";
}

async function refresh() {
  try {
    const read = async (path) => (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    const [{ queues }, models] = await Promise.all([read("status"), read("v1/models")]);
    const total = (of) => queues.reduce((sum, queue) => sum + of(queue), 0);
    const workers = counted(total((queue) => queue.workers.length), "worker");
    summarise(`${workers}, ${total((q) => q.running)} running, ${total((q) => q.waiting)} waiting`, { stale: false });
    patch($("queues"), queues.map(showQueue));
    showModels(models.data.filter((model) => model.tasks.includes("generate")), queues);
    lastSeen = new Date();
    acceptKey();
    explainWait(queues);
  } catch (error) {
    const age = lastSeen ? ` The figures are from ${lastSeen.toLocaleTimeString()}.` : "";
    summarise(error.message + age, { stale: true });
    explainWait(null);
  }
}

$("workers").open = matchMedia("(min-width: 46.01rem)").matches;
(async () => {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
})();
