"use strict";
// Users' words enter the page only as text nodes and attribute values.

const rowHeight = 28;
const refreshMs = 1000;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = (value) => Math.round(value).toLocaleString("en-US");
const rough = (value) => (value >= 100 ? whole(value) : String(Number(value.toPrecision(2))));
const percent = (part) => `${Math.round(100 * part)}%`;
const counted = (count, thing) => `${whole(count)} ${thing}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const most = (values) => values.reduce((best, value) => Math.max(best, value), 1e-9);

function time(seconds) {
  if (seconds < 1) return `${rough(1000 * seconds)} ms`;
  if (seconds < 600) return `${rough(seconds)} s`;
  return seconds < 36000 ? `${whole(seconds / 60)} min` : `${whole(seconds / 3600)} h`;
}

// Each part is a class and a fraction of the length.
function bar(parts, mark) {
  const width = (fraction) => `${100 * Math.min(fraction, 1)}%`;
  return html("span", { class: "bar" },
    parts.map(([kind, fraction]) => html("span", { class: kind, style: `width:${width(fraction)}` })),
    mark && html("span", { class: "mark", style: `left:${width(mark)}` }));
}

const legend = (kinds, words) =>
  html("p", { class: "legend" }, kinds.map((kind) => [html("i", { class: kind }), kind]), words);

// Each column is a title, a function from a row to its content, and perhaps a class.
function table(columns, rows) {
  const titleClass = (kind) => (kind ? "text" : "");
  return html("table", {},
    html("tr", {}, columns.map(([title, , kind]) => html("th", { class: titleClass(kind) }, title))),
    rows.map((row) => html("tr", {}, columns.map(([, content, kind]) => {
      const cell = html("td", { class: kind ? `text ${kind}` : "" }, content(row));
      if (kind) cell.title = cell.textContent;
      return cell;
    }))));
}

const count = (value) => (value ? whole(value) : html("span", { class: "faint" }, "–"));
const trouble = (value) => html("span", { class: value ? "trouble" : "" }, count(value));

function latency({ latency_ms: { p50, p99 }, deadline_ms: deadline }) {
  if (!p99) return count(0);
  const figures = `${time(p50 / 1000)} / ${time(p99 / 1000)}`;
  if (!deadline) return figures;
  const scale = Math.max(1.25 * deadline, p99);
  return [`${figures} of ${time(deadline / 1000)}`,
    bar([[p99 > deadline ? "late" : "in-time", p99 / scale]], deadline / scale)];
}

// Each stage's figures, with rates since `earlier` or else over the whole run.
function stagesOf(report, earlier) {
  const span = earlier ? report.devices_until_seconds - earlier.devices_until_seconds : 0;
  return report.order.map((name) => {
    const stage = report.stages[name];
    const rate = (key) => (span > 0
      ? Math.max(stage[key] - earlier.stages[name][key], 0) / span
      : stage[key] / (report.seconds || Infinity));
    const start = `"${name}" `;
    const waits = (report.waits ?? []).filter((wait) => wait.startsWith(start));
    return {
      ...stage, name,
      flow: rate("completed"), out: rate("emitted"),
      busy: rate("busy_seconds"), lent: rate("borrowed_seconds"),
      wait: waits.map((wait) => wait.slice(start.length)).join("; "),
    };
  });
}

// An arc for each edge, beside the table. Longer ones swing wider, and busier ones are thicker.
function edges(stages, limit) {
  const rows = new Map(stages.map((stage, row) => [stage.name, row]));
  const width = 76;
  const x = width - 8;
  const y = (row) => (row + 0.5) * rowHeight;
  const busiest = most(stages.map((stage) => stage.out));
  const arc = (name, to, kind) => {
    const from = rows.get(name);
    const swing = x - Math.min(6 + 14 * Math.sqrt(Math.abs(to - from)) + (kind ? 8 : 0), 86);
    return svg("path", {
      class: `edge ${kind}`,
      "stroke-width": kind ? 1.5 : 1 + 3 * Math.sqrt(stages[from].out / busiest),
      d: `M${x} ${y(from)}C${swing} ${y(from)} ${swing} ${y(to)} ${x} ${y(to)}`,
    }, svg("title", {}, `${name} → ${stages[to].name}`));
  };
  return svg("svg", { width, height: stages.length * rowHeight },
    stages.map((stage, row) => [...(stage.from ?? []).map((name) => arc(name, row, "")),
      ...[...(stage.follows ?? []), ...(stage.asks ?? [])].map((name) => arc(name, row, "follows"))]),
    stages.map((stage, row) =>
      svg("circle", { class: stage.name === limit ? "dot limit" : "dot", cx: x, cy: y(row), r: 4.5 })));
}

function pipelineSection(report, earlier) {
  const stages = stagesOf(report, earlier);
  const longest = most(stages.map((stage) => stage.queued));
  const use = ({ device, busy, lent, share }) => {
    const all = device === "gpu" ? report.gpus : report.cores;
    return device
      ? [percent(busy / all), bar([["owned", Math.max(busy - lent, 0) / all], ["borrowed", lent / all]], share)]
      : count(0);
  };
  const columns = [
    ["stage", (stage) => stage.name, "name"],
    ["tasks/s", (stage) => rough(stage.flow)],
    ["completed", (stage) => count(stage.completed)],
    ["queued", (stage) => [count(stage.queued), stage.queued > 0 && bar([["queued", stage.queued / longest]])]],
    ["spilled", (stage) => count(stage.spilled)],
    ["failed", (stage) => trouble(stage.failed)],
    ["late", (stage) => trouble(stage.late)],
    ["loading", (stage) => (stage.loading_seconds >= 0.05 ? time(stage.loading_seconds) : count(0))],
    ["of its devices", use],
    ["latency, p50 / p99", latency],
  ];
  if (stages.some((stage) => stage.lag)) {
    columns.push(["lag, mean / max", ({ lag }) => (lag ? `${rough(lag.mean)} / ${whole(lag.max)}` : count(0))]);
  }
  if (report.status === "running") columns.push(["now", (stage) => stage.wait || "has ended", "wait"]);
  return [html("h2", {}, "Pipeline"),
    legend(["owned", "borrowed"], ". Tasks flow down the solid arcs, and a dashed one is followed or asked. " +
      "An upright mark is a share or a deadline."),
    html("div", { class: "pipeline scrolls" }, edges(stages, report.bottleneck?.stage), table(columns, stages))];
}

function phasesSection({ phases = [] }) {
  const end = phases.at(-1)?.to_seconds;
  const extent = ({ from_seconds: from, to_seconds: to, loading }) =>
    bar([["idle", from / end], [loading ? "loading" : "owned", (to - from) / end]]);
  return phases.length > 1 && [html("h2", {}, "Phases"), html("div", { class: "phases" },
    phases.map((phase) => [extent(phase),
      html("span", { class: "faint" }, `${phase.from_seconds ? time(phase.from_seconds) : 0} to ${time(phase.to_seconds)}`),
      html("span", {}, phase.reason)]))];
}

function modelsSection({ models }) {
  const answers = (model, isWanted) =>
    sum(Object.entries(model.requests).map(([code, times]) => (isWanted(Number(code)) ? times : 0)));
  const isRefusal = (code) => code === 429 || code === 503;
  return models && [html("h2", {}, "Models"), html("div", { class: "scrolls" }, table([
    ["model", (model) => model.name, "name"],
    ["version", (model) => count(model.version)],
    ["under way", (model) => count(model.under_way)],
    ["answered", (model) => count(answers(model, (code) => code === 200))],
    ["refused", (model) => trouble(answers(model, isRefusal))],
    ["wrong", (model) => count(answers(model, (code) => code === 400))],
    ["abandoned", (model) => count(answers(model, (code) => code === 499))],
    ["failed", (model) => trouble(answers(model, (code) => code >= 500 && !isRefusal(code)))],
    ["latency, p50 / p99", latency],
    ...(Object.values(models).some((model) => model.first_token) ? [
      ["first token", (model) => (model.first_token ? latency(model.first_token) : count(0))],
      ["between tokens", (model) => (model.between_tokens ? latency(model.between_tokens) : count(0))],
    ] : []),
  ], Object.entries(models).map(([name, model]) => ({ ...model, name }))))];
}

function timeline(device, until) {
  const area = (kind, heights) => svg("path", {
    class: kind,
    d: `M0 100${heights.map((height, at) => `V${100 - Math.min(height, 100)}H${at + 1}`).join("")}V100Z`,
  });
  const { owned_percent: owned, borrowed_percent: borrowed } = device;
  const busy = (device.owned_seconds + device.borrowed_seconds) / until;
  return html("div", { class: "device" },
    html("div", {}, html("b", {}, `node ${device.node} ${device.name}`), html("br", {}),
      html("span", { class: "legend" }, `${percent(busy)} held, ${percent(device.borrowed_seconds / until)} borrowed`)),
    svg("svg", { viewBox: `0 0 ${until / device.stretch_seconds} 100`, preserveAspectRatio: "none" },
      area("borrowed", owned.map((height, at) => height + borrowed[at])), area("owned", owned)));
}

function devicesSection({ devices = [], devices_until_seconds: until }) {
  const shown = devices.filter((device) => device.owned_percent);
  return until > 0 && shown.length > 0 && [html("h2", {}, "Devices"),
    legend(["owned", "borrowed", "idle"],
      shown.length < devices.length && `. These are the first ${shown.length} of ${devices.length}.`),
    shown.map((device) => timeline(device, until)),
    html("div", { class: "device legend" }, html("span", {}), html("div", { class: "axis" },
      [0, 1, 2, 3, 4].map((quarter) => html("span", {}, quarter ? time(until * quarter / 4) : "0"))))];
}

function failuresSection(report) {
  const failures = [
    ...(report.error ? [["The run failed", report.error]] : []),
    ...(report.recoveries ?? []).map(({ seconds, cause }) => [`The run recovered after ${time(seconds)}`, cause]),
    ...Object.entries(report.stages).filter(([, stage]) => stage.last_failure).map(([name, stage]) =>
      [`"${name}" retried ${counted(stage.retried, "task")} and gave up on ${whole(stage.failed)}. The last cause`,
        stage.last_failure]),
  ];
  return failures.length > 0 && [html("h2", { class: "trouble" }, "Failures"),
    failures.map(([what, text]) => [html("p", {}, `${what}:`), html("pre", {}, text)])];
}

function heading(report) {
  const facts = [
    report.simulation && "simulated",
    `${report.policy} policy`,
    counted((report.nodes ?? []).filter((node) => !node.lost).length, "node"),
    counted(report.cores, "core"),
    report.gpus > 0 && counted(report.gpus, "GPU"),
    time(report.seconds),
    `${percent(report.utilization)} utilization`,
  ];
  return [
    html("h1", {}, report.pipeline,
      html("span", { class: report.status === "failed" ? "status trouble" : "status" }, report.status)),
    html("p", { class: "faint" }, facts.filter(Boolean).join(" · ")),
    report.bottleneck && html("p", { class: "bottleneck" }, report.bottleneck.reason),
  ];
}

function show(report, earlier) {
  const main = document.querySelector("main");
  const scrolled = main.querySelector(".pipeline")?.scrollLeft ?? 0;
  document.title = `${report.pipeline} · Spillway`;
  main.replaceChildren(html("div", {}, heading(report), failuresSection(report),
    phasesSection(report), modelsSection(report), pipelineSection(report, earlier), devicesSection(report)));
  main.querySelector(".pipeline").scrollLeft = scrolled;
}

async function follow(earlier) {
  let latest = earlier;
  // Drawing again would take away the text that someone is selecting.
  if (!document.hidden && getSelection().isCollapsed) {
    try {
      const response = await fetch(new URL("status", location.origin + location.pathname), { cache: "no-store" });
      if (!response.ok) throw new Error(response.statusText);
      latest = await response.json();
      show(latest, String(latest.order) === String(earlier.order) ? earlier : undefined);
    } catch {
      const status = document.querySelector(".status");
      status.textContent = "no answer: if the run has ended, its folder has report.html";
      status.classList.add("trouble");
    }
  }
  setTimeout(follow, refreshMs, latest);
}

const first = JSON.parse(document.getElementById("report").textContent);
show(first);
if (first.status === "running") setTimeout(follow, refreshMs, first);
