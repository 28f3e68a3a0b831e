// Draws what /live says, once a second. Whatever the service sends goes in as text nodes.
"use strict";

const POLL_MS = 1000, PATIENCE_MS = 10000, SPANS_MINUTES = [1, 2, 5, 10], NOTICEABLE_WAIT = 0.05;
const find = (selector) => document.querySelector(selector);
const whole = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
let latest = null;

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
  find(`#${id} b`).textContent = figure;
  find(`#${id} span`).textContent = caption;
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
  svg.setAttribute("aria-label", `${figure} ${caption}`);
  svg.replaceChildren(...parts);
}

// A row is a list of cells, and a cell is some text or a list of nodes.
function table(id, rows, total, caption, whenEmpty) {
  const heads = document.querySelectorAll(`#${id} th`), body = find(`#${id} tbody`), selection = getSelection();
  find(`#${id} h2 span`).textContent = caption;
  find(`#${id} table`).hidden = !rows.length;
  const more = total > rows.length ? `And ${whole(total - rows.length)} more, which dataservice status lists.` : "";
  find(`#${id} > p`).textContent = total ? more : whenEmpty;
  if (!selection.isCollapsed && body.contains(selection.anchorNode)) return; // the user is copying from it
  const cell = (content, index) => {
    const node = make("td", heads[index].className, ...(Array.isArray(content) ? content : [make("span", "", content)]));
    node.dataset.label = heads[index].textContent.trim();
    return node;
  };
  body.replaceChildren(...rows.map((cells) => make("tr", "", ...cells.map(cell))));
}

function jobRow(job) {
  const place = `Epoch ${job.epoch} · ${whole(job.position)}${job.length ? ` of ${whole(job.length)}` : " so far"}`;
  return [
    [make("b", "", job.name || "Unnamed"), make("small", "", job.pipeline.replaceAll(" -> ", " → "))],
    [make("span", "", place), ...(job.length ? [bar(job.position / job.length)] : []), make("small", "", `id ${job.id}`)],
    short(job.elements_per_second),
    dataRate(job.bytes_per_second),
    [make("span", job.wait_share >= NOTICEABLE_WAIT ? "warn" : "", percent(job.wait_share))],
    whole(job.clients),
  ];
}

function workerRow(worker) {
  return [
    [make("code", "", worker.address)],
    [make("small", "", percent(worker.busy_share)), bar(worker.busy_share ?? 0)],
    whole(worker.executors),
    whole(worker.tasks),
    [worker.draining ? make("span", "warn", "Draining") : make("span", "good", "Serving")],
  ];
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
  return [...rows.values()];
}

function draw() {
  if (latest === null) return;
  const { address, summary, jobs, workers, history } = latest;
  find("#address").textContent = address;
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
  find("#gpus").hidden = !summary.gpus;
}

function showState(live, text) {
  Object.assign(find("#state"), { className: live ? "good" : "bad", textContent: text });
  find("main").classList.toggle("stale", !live);
}

async function poll() {
  try {
    if (!document.hidden || latest === null) {
      const response = await fetch("live", { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status === 401) return location.reload(); // the dispatcher has restarted
      latest = await response.json();
      showState(true, "Live");
    }
  } catch {
    showState(false, "The dispatcher does not answer");
  }
  setTimeout(poll, POLL_MS);
  draw();
}

addEventListener("resize", draw);
poll();
