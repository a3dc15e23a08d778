// The list of models, and which of them is chosen.
const modelInputs = new Map(); // This also remembers the models that have lost their workers.

// Where nothing is known of the model yet, its worker decides.
const modelSees = () => modelInputs.get(kept.model)?.includes("image") ?? true;

// Returns the queue that a model's name leads to. As in the gateway, the first that has it wins,
// and a queue with a live worker comes before one without.
function queueOf(name, queues) {
  const namesOf = (queue, { model, adapters }) => [model, ...adapters.flatMap((each) => [each, `${queue}:${each}`])];
  const has = (queue, worker) => worker && namesOf(queue, worker).includes(name);
  const found = queues.find(({ queue }) => queue === name)
    ?? queues.find(({ queue, workers }) => has(queue, workers[0]))
    ?? queues.find(({ on_demand }) => on_demand?.names.includes(name))
    ?? queues.find(({ queue, last_worker }) => has(queue, last_worker));
  return found?.queue;
}

// The choice stays while its queue has no worker, so that another queue's model does not answer
// unasked. It moves to the model that takes over that queue, or to any if the queue itself is gone.
function chooseModel(names, queues) {
  if (!names.includes(kept.model)) {
    const hasQueue = queues.some(({ queue }) => queue === kept.queue);
    const successor = names.find((name) => !hasQueue || queueOf(name, queues) === kept.queue);
    if (successor && kept.model) setText($("notice"), `The model is now ${successor}, in place of ${kept.model}.`);
    kept.model = successor ?? kept.model;
  }
  kept.queue = queueOf(kept.model, queues) ?? kept.queue;
}

function showModels(models, queues) {
  const names = models.map(({ id }) => id);
  for (const { id, inputs } of models) modelInputs.set(id, inputs);
  chooseModel(names, queues);
  const all = names.includes(kept.model) || !kept.model ? names : [kept.model, ...names];
  patch($("model"), all.map((name) => new Option(names.includes(name) ? name : `No worker: ${name}`, name)));
  if ($("model").value !== kept.model) $("model").value = kept.model;
  $("model").hidden = !all.length;
  $("model").onchange = () => {
    kept.model = $("model").value;
    chooseModel(names, queues);
    keep();
  };
}
