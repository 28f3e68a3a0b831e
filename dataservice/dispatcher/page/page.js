// Draws what /live says, once a second. Whatever the service sends goes in as text nodes.
"use strict";

const POLL_MS = 1000, PATIENCE_MS = 10000, SPANS_MINUTES = [1, 2, 5, 10], NOTICEABLE_WAIT = 0.05;
const find = (selector) => document.querySelector(selector);
const whole = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const TONES = {
  worker_joined: "good", worker_drained: "quiet", worker_lost: "bad", executor_stuck: "warn", executor_crashed: "bad",
  dispatcher_restarted: "warn", job_finished: "good", job_stopped: "quiet", job_cancelled: "warn", job_failed: "bad",
  job_lost: "bad",
};
const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
let latest = null, heardAt = 0;

function duration(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find((one) => seconds >= 2 * one[1]) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit}`;
}

function dataRate(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes * 1.0005)) / 3));
  return `${short(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}/s`;
}

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS(find("svg").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Makes the children of `node` like `wanted`, and leaves alone whatever is right already. So the figures go on while
// the user has text selected, and the selection stays. Rows are matched by their keys, and other nodes by their order.
function update(node, wanted) {
  const keyOf = (child, index) => `${child.nodeName} ${child.dataset?.key ?? index}`;
  const keys = new Set(wanted.map(keyOf)), kept = new Map();
  [...node.childNodes].forEach((child, index) => {
    const key = keyOf(child, index);
    if (keys.has(key) && !kept.has(key)) kept.set(key, child);
    else child.remove();
  });
  let next = node.firstChild;
  wanted.forEach((model, index) => {
    const key = keyOf(model, index), child = kept.get(key) ?? model;
    kept.delete(key);
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
    if (child !== model) imitate(child, model);
  });
}

function imitate(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeType === Node.TEXT_NODE) return void (node.data = model.data);
  for (const { name } of [...node.attributes]) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (name === "style") node.style.cssText = value; // the page's policy forbids setting that attribute
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, [...model.childNodes]);
}

const setText = (selector, text) => update(find(selector), text ? [new Text(text)] : []);

function bar(share) {
  const fill = make("div", "");
  fill.style.width = percent(Math.min(1, share));
  return make("div", "bar", fill);
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= value);
}

// A point of the history starts with its age in seconds. A null value leaves a gap.
function plot(id, history, column, top, format, figure, caption) {
  setText(`#${id} b`, figure);
  setText(`#${id} span`, caption);
  const svg = find(`#${id} svg`), { width, height } = svg.getBoundingClientRect();
  const minutes = SPANS_MINUTES.find((span) => 60 * span >= history[0][0]) ?? SPANS_MINUTES.at(-1);
  const left = 38, bottom = height - 18;
  const x = (age) => width - ((width - left) * age) / (60 * minutes);
  const y = (value) => bottom - ((bottom - 6) * value) / top;
  const parts = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  parts.push(shape("text", { x: left, y: height - 2 }, `${minutes} min ago`));
  parts.push(shape("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"));
  const runs = [[]];
  for (const point of history) {
    if (point[column] === null) runs.push([]);
    else runs.at(-1).push([x(point[0]), y(point[column])]);
  }
  for (const run of runs.filter((run) => run.length > 1)) {
    const outline = [[run[0][0], bottom], ...run, [run.at(-1)[0], bottom]];
    parts.push(shape("polygon", { class: "area", points: outline.join(" ") }));
    parts.push(shape("polyline", { class: "curve", points: run.join(" ") }));
  }
  for (const event of latest.events.filter((event) => event.age_seconds <= 60 * minutes).reverse()) {
    const at = x(event.age_seconds), mark = shape("g", { class: `mark ${TONES[event.kind]}` });
    mark.append(shape("title", {}, capitalized(event.text)), shape("line", { x1: at, x2: at, y1: 0, y2: bottom }));
    mark.append(shape("circle", { cx: at, cy: 0, r: 3.5 }));
    parts.push(mark);
  }
  svg.setAttribute("aria-label", `${figure} ${caption}`);
  update(svg, parts);
}

// A row has a `key` that stays the same, `cells`, and perhaps `notes`, which are nodes for a wide line below it.
// A cell is some text or a list of nodes.
function table(id, rows, total, caption, whenEmpty) {
  const heads = document.querySelectorAll(`#${id} th`);
  setText(`#${id} h2 span`, caption);
  find(`#${id}`).hidden = !total && !whenEmpty;
  find(`#${id} table`).hidden = !rows.length;
  const more = total > rows.length ? `And ${whole(total - rows.length)} more.` : "";
  setText(`#${id} > p`, total ? more : whenEmpty);
  const cell = (content, index) => {
    const node = make("td", heads[index].className, ...(Array.isArray(content) ? content : [make("span", "", content)]));
    node.dataset.label = heads[index].textContent.trim();
    return node;
  };
  const repeats = new Map();
  const lines = ({ key, cells, notes = [] }) => {
    repeats.set(key, (repeats.get(key) ?? 0) + 1);
    const nodes = [make("tr", "", ...cells.map(cell))];
    if (notes.length) nodes.push(make("tr", "note", Object.assign(make("td", "", ...notes), { colSpan: heads.length })));
    nodes.forEach((node, index) => (node.dataset.key = `${key} ${repeats.get(key)} ${index}`));
    return nodes;
  };
  update(find(`#${id} tbody`), rows.flatMap(lines));
}

const block = (text) => (text ? [make("pre", "", text)] : []);
const jobName = (name) => Object.assign(make("b", "", name || "Unnamed"), { title: name });
const waiting = (job) => [make("span", job.wait_share >= NOTICEABLE_WAIT ? "warn" : "", percent(job.wait_share))];

function nameAndProgress(job) {
  const total = job.length ? ` of ${whole(job.length)}` : job.epoch_finished ? "" : " so far";
  const place = `Epoch ${job.epoch} · ${whole(job.position)}${total}${job.epoch_finished ? " · complete" : ""}`;
  return [
    [jobName(job.name), make("small", "", job.pipeline.replaceAll(" -> ", " → "))],
    [make("span", "", place), ...(job.length ? [bar(job.position / job.length)] : []), make("small", "", `id ${job.id}`)],
  ];
}

function jobRow(job) {
  const isSlow = job.bottleneck !== null && job.bottleneck !== "trainer";
  const shares = job.steps.map((step) => make("div", "", step.label, " ", percent(step.share), bar(step.share)));
  const caption = make("div", "", `Executors' time, last ${duration(job.verdict_seconds)}:`);
  return {
    key: job.id,
    cells: [
      ...nameAndProgress(job), short(job.elements_per_second), dataRate(job.bytes_per_second), waiting(job),
      whole(job.clients),
    ],
    notes: [
      make("span", `verdict ${isSlow ? "warn" : "quiet"}`, job.verdict),
      make("div", "steps", ...(shares.length ? [caption, ...shares] : [])),
      ...block(job.error),
    ],
  };
}

function endedRow(job) {
  const outcome = make("span", TONES[`job_${job.outcome}`], capitalized(job.outcome));
  return {
    key: job.id,
    cells: [...nameAndProgress(job), [outcome], whole(job.elements), waiting(job), `${duration(job.age_seconds)} ago`],
    notes: block(job.error),
  };
}

function stuckRow(stuck) {
  const job = [jobName(stuck.job_name), make("small", "", `id ${stuck.job_id}`)];
  const workers = stuck.workers.map((address) => make("code", "", address));
  return {
    key: `${stuck.job_id} ${stuck.place}`,
    cells: [job, workers, stuck.place, whole(stuck.executors), [make("span", "warn", duration(stuck.seconds))]],
    notes: block(stuck.stack),
  };
}

function eventRow(event) {
  return {
    key: event.text,
    cells: [[make("span", `event ${TONES[event.kind]}`, capitalized(event.text))], `${duration(event.age_seconds)} ago`],
    notes: event.kind.startsWith("job_") ? [] : block(event.detail), // a job's error is among the ended jobs
  };
}

function workerRow(worker) {
  const state = [worker.draining ? make("span", "warn", "Draining") : make("span", "good", "Serving")];
  if (worker.stuck_executors) state.push(make("span", "warn", `${whole(worker.stuck_executors)} stuck`));
  const busy = [make("small", "", percent(worker.busy_share)), bar(worker.busy_share ?? 0)];
  return {
    key: worker.address,
    cells: [[make("code", "", worker.address)], busy, whole(worker.executors), whole(worker.tasks), state],
  };
}

// The workers of one machine see the same GPUs. Each is shown once, with the worker that has granted it.
function gpuRows(workers) {
  const rows = new Map();
  for (const worker of workers) {
    for (const gpu of worker.gpus.filter((gpu) => gpu.granted || !rows.has(gpu.uuid))) {
      rows.set(gpu.uuid, [
        [make("b", "", `${gpu.name} · ${gpu.model}`), make("small", "", gpu.uuid)],
        [make("code", "", worker.address)],
        [gpu.granted ? make("span", "good", "Granted") : make("span", "quiet", "Free")],
      ]);
    }
  }
  return [...rows].map(([key, cells]) => ({ key, cells }));
}

function draw() {
  if (latest === null) return;
  const { address, summary, jobs, workers, stuck, ended_jobs, events, history } = latest;
  setText("#address", address);
  document.title = `${address} · dataservice`;
  const top = roundedUp(Math.max(...history.map((point) => point[1])));
  const executors = counted(summary.executors, "executor");
  const rate = `elements/s · ${dataRate(summary.bytes_per_second)}`;
  plot("throughput", history, 1, top, short, short(summary.elements_per_second), rate);
  plot("wait", history, 3, 1, percent, percent(summary.wait_share), "of the training loops' time");
  plot("busy", history, 4, 1, percent, percent(summary.busy_share), `of ${executors}`);
  table("jobs", jobs.map(jobRow), summary.jobs, whole(summary.jobs),
    `None. Start one with dataset.distribute("${address}")`);
  table("workers", workers.map(workerRow), summary.workers, whole(summary.workers),
    `None. Start one with dataservice worker --dispatcher ${address}`);
  table("gpus", gpuRows(workers), summary.gpus, `${summary.gpus_granted} of ${summary.gpus} granted`, "");
  const unlisted = stuck.reduce((left, one) => left - one.executors, summary.stuck_executors);
  table("stuck", stuck.map(stuckRow), stuck.length + unlisted, whole(summary.stuck_executors), "");
  table("ended", ended_jobs.map(endedRow), ended_jobs.length, whole(ended_jobs.length), "");
  table("events", events.map(eventRow), events.length, whole(events.length), "");
}

function showState(live, text) {
  find("#state").className = live ? "good" : "bad";
  setText("#state", text);
  find("main").classList.toggle("stale", !live);
}

async function poll() {
  try {
    if (!document.hidden || latest === null) {
      const response = await fetch("live", { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status === 401) return location.reload(); // the dispatcher has restarted
      latest = await response.json();
      heardAt = Date.now();
      showState(true, "Live");
    }
  } catch {
    const age = latest === null ? "" : `. These figures are from ${new Date(heardAt).toLocaleTimeString()}`;
    showState(false, `The dispatcher does not answer${age}`);
  }
  setTimeout(poll, POLL_MS);
  draw();
}

addEventListener("resize", draw);
poll();
