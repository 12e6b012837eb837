// Draws what page.py puts in #data. A run's own text reaches the document only as text nodes,
// and reaches Plotly, whose labels are a kind of HTML, only through `escaped`.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

const ALARM = "#d0112b", ZERO = "#c3c9d1", ABSENT = -1;
const LINES = ["#1d5fa8", "#2f9e63", "#7b52ab", "#0f9bb0", "#8a6d3b", "#52606d", "#b59a00", "#111"];
const SIZE = ["#ffffd9", "#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4", "#1d91c0", "#225ea8", "#253494", "#081d58"];
const CHANGE = ["#123f7a", "#4a8cc7", "#bcd7ec", "#f4f5f6", "#fdd9a0", "#f08c1e", "#7f3b08"];
const SHARE = ["#e6eef7", "#c6dbef", "#9ecae1", "#4292c6", "#08306b"];
const KINDS = {
  weights: "Weights", grads: "Gradients", activations: "Activations", updates: "Updates",
  other: "Histograms", "other grads": "Histograms of gradients",
};
const FLOAT16 = [[65504, "largest"], [2 ** -14, "smallest normal"], [2 ** -24, "smallest"]];
const FONT = { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#3e4c59" };
const RUNS_AT_FIRST = 3, FINDINGS_AT_FIRST = 5, NAMES_IN_A_FINDING = 4, NAMES_IN_A_MAP = 32;

// Elements and text

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.filter((child) => child));
  return made;
}

const div = (className, ...children) => element("div", { className }, ...children);
const note = (text) => element("span", { className: "note" }, text);
const bar = (title, ...more) => div("bar", element("h2", {}, title), ...more);
const escaped = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const range = (count) => Array.from({ length: count }, (_, at) => at);
const floats = (text) => new Float32Array(bytes(text).buffer);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const median = (values) => new Float64Array(values).sort()[values.length >> 1];
const isSize = (value) => value > 0 && value < Infinity;

function bytes(text) {
  const binary = atob(text);
  return new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at));
}

function number(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : "infinite";
  const size = Math.abs(value), rounded = Number(value.toPrecision(3));
  return size && (size < 1e-3 || size >= 1e5) ? rounded.toExponential().replace("+", "") : `${rounded}`;
}

function menu(label, options, chosen, onchange) {
  const select = element("select", { ariaLabel: label, onchange: () => onchange(select.value) });
  for (const [value, text] of options) select.add(new Option(text, value, false, value == chosen));
  return select;
}

const stops = (colours) => colours.map((colour, at) => [at / (colours.length - 1), colour]);

function key(colours, labels, swatches) {
  const ramp = div("ramp", ...labels.map((label) => element("span", {}, label)));
  ramp.style.backgroundImage = `linear-gradient(to right, ${colours})`;
  const more = swatches.flatMap(([colour, text]) => [element("i", { style: `background: ${colour}` }), text]);
  return div("key", ramp, ...more);
}

// The dotted path that all layers share, and each name without it. The model's output is no layer.
function shortened(names) {
  const layers = names.filter((name) => !/^output($|\/)/.test(name));
  let shared = (layers[0] ?? "").replace(/[^./]*$/, "");
  const leavesAName = (name) => name.startsWith(shared) && !/^\d+$/.test(name.slice(shared.length));
  while (shared && !layers.every(leavesAName)) shared = shared.replace(/[^./]*.$/, "");
  return [shared, names.map((name) => (name.startsWith(shared) ? name.slice(shared.length) : name))];
}

// The row of a map that has a name from a finding, or else the first row inside that module, or -1.
function rowFor(map, finding, name) {
  if (map.tags?.includes(name)) return map.tags.indexOf(name);
  if (map.prefix != finding.prefix) return -1;
  if (map.names.includes(name)) return map.names.indexOf(name);
  return map.names.findIndex((one) => one.startsWith(`${name}.`) || one.startsWith(`${name}/`));
}

const clipped = (name) => (name.length > 34 ? `${name.slice(0, 14)}…${name.slice(-19)}` : name);

// Charts. Each is drawn when it first comes near the window.

// Plotly can fit a margin to its labels, but then draws the chart twice.
const ruler = Object.assign(element("canvas").getContext("2d"), { font: `bold ${FONT.size}px ${FONT.family}` });
const tip = element("div", { id: "tip", hidden: true });
const waiting = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    waiting.unobserve(target);
    target.draw();
  }
}, { rootMargin: "100px" });

// `figure` gives the traces, the layout, and what to say of a point or do when it is clicked.
function chart(title, subtitle, height, figure) {
  const plot = element("div", { className: "plot", style: `height: ${height}px` });
  plot.draw = async () => {
    const { traces, layout, describe, onclick } = await figure();
    if (!plot.isConnected) return;
    const axis = { zeroline: false, gridcolor: "#eef0f3", exponentformat: "e" };
    await Plotly.newPlot(plot, traces.map((trace) => ({ hoverinfo: "none", ...trace })), {
      font: FONT, height, showlegend: false, hovermode: "closest", ...layout,
      margin: { l: 52, r: 14, t: 20, b: 24, ...layout.margin },
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    }, { responsive: true, displayModeBar: false });
    plot.on("plotly_hover", ({ points, event }) => {
      tip.textContent = describe(points[0]);
      tip.hidden = !tip.textContent;
      tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
      tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
    });
    plot.on("plotly_unhover", () => (tip.hidden = true));
    if (onclick) plot.on("plotly_click", ({ points }) => onclick(points[0]));
    plot.classList.add("drawn");
  };
  waiting.observe(plot);
  return div("chart", element("h3", {}, `${title} `, element("small", {}, subtitle)), plot);
}

// A line for each finding, at `place(finding)` unless that is null. Close ones share a label.
function marks(run, place, span) {
  const shapes = [], annotations = [];
  run.findings.forEach((finding, at) => {
    const x = place(finding), label = annotations.at(-1);
    if (x === null) return;
    const line = { color: ALARM, width: 1, dash: "dot" };
    shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
    if (label && x - label.x < span / 12) label.text += label.text.length < 20 ? ` ${at + 1}` : "";
    else annotations.push({ x, text: `#${at + 1}`, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: { color: ALARM } });
  });
  return { shapes, annotations };
}

function curves(run, group, title, runs) {
  const { shown, more } = run[group];
  if (!shown.length) return null;
  const subtitle = (shown.length == 1 ? shown[0].tag : "") + (more ? ` ${more} more not shown` : "");
  return chart(title, subtitle, shown.length > 1 ? 190 + 8 * shown.length : 190, () => {
    // Runs share an axis, unless one would flatten the other.
    const valuesOf = (one) => one[group].shown.flatMap((curve) => [...floats(curve.values)]).filter(Number.isFinite);
    const reach = (values) => Math.log10(most(values.map(Math.abs))), own = reach(valuesOf(run));
    const finite = runs.map(valuesOf).filter((values, at) => runs[at] == run || Math.abs(reach(values) - own) < 1).flat();
    const positive = finite.filter(isSize);
    // A rate may begin or end near zero, which is no reason for a log axis.
    const log = least(finite) >= 0 && most(positive) > 30 * (group == "rates" ? median : least)(positive);
    const ends = log ? [least(positive), most(positive)].map(Math.log10) : [least(finite), most(finite)];
    if (!log && ends[0] > 0) ends[0] = 0; // So that a small wobble looks small.
    const pad = (ends[1] - ends[0]) * 0.06 || 1, top = log ? 10 ** ends[1] : ends[1];
    const traces = shown.flatMap(({ tag, steps, values: packed }, at) => {
      const values = [...floats(packed)], faults = steps.filter((_, i) => !Number.isFinite(values[i]));
      const said = (i) => `${tag}\nstep ${steps[i]}: ${number(values[i])}`;
      const alone = (i) => !Number.isFinite(values[i - 1]) && !Number.isFinite(values[i + 1]);
      return [{
        x: steps, y: values.map((value) => (Number.isFinite(value) ? value : null)), name: escaped(clipped(tag)),
        mode: steps.length < 30 || (faults.length && steps.some((_, i) => Number.isFinite(values[i]) && alone(i))) ? "lines+markers" : "lines",
        line: { color: LINES[at], width: 1.5, simplify: false }, marker: { size: 4 }, meta: { said },
      }, {
        x: faults, y: faults.map(() => (finite.length ? top : 1)), mode: "markers", showlegend: false,
        marker: { color: ALARM, symbol: "x", size: 7 }, meta: { said: (i) => said(steps.indexOf(faults[i])) },
      }];
    });
    const sayings = traces.map((trace) => trace.meta.said);
    const [first, last] = run.steps, margin = (last - first) / 50 || 1;
    const marked = marks(run, (finding) => finding.place ?? finding.step, last - first);
    const fault = least(traces.flatMap((trace, at) => (at % 2 ? trace.x : [])));
    if (fault < Infinity) {
      marked.annotations.push({
        x: fault, yref: "paper", y: 0.9, text: "NaN or inf", xanchor: last - fault < (last - first) / 6 ? "right" : "left",
        yanchor: "top", showarrow: false, font: { color: ALARM },
      });
    }
    return {
      traces: traces.map(({ meta, ...trace }) => trace),
      describe: (point) => sayings[point.curveNumber](point.pointIndex),
      layout: {
        ...marked, showlegend: shown.length > 1, legend: { orientation: "h", y: -0.14, yanchor: "top" },
        xaxis: { range: [first - margin, last + margin], exponentformat: "none" },
        yaxis: { type: log ? "log" : "linear", nticks: 6, visible: finite.length > 0,
          range: finite.length ? [ends[0] - pad, ends[1] + pad] : [0, 1.06],
          ...(log && { dtick: Math.ceil((ends[1] - ends[0]) / 5) }) },
      },
    };
  });
}

// Heat maps. Columns are equally wide, whatever their steps, so that none is too thin to see.

const stepsOf = ({ first, last }, at) =>
  first[at] == last[at] ? `step ${first[at]}` : `steps ${first[at]} to ${last[at]}`;

function stepAxis(run, { first, last }) {
  const stride = Math.ceil(first.length / 7), tickvals = range(first.length).filter((at) => at % stride == 0);
  const place = ({ step, place }) => {
    if (run.otherUnits && place === null) return null; // Its step is not in the watcher's units.
    if (step < first[0] || step > last.at(-1)) return null;
    const at = last.findIndex((end) => end >= step);
    return step >= first[at] ? at : at - 0.5;
  };
  return {
    ...marks(run, place, first.length),
    xaxis: { tickvals, ticktext: tickvals.map((at) => `${first[at]}`), range: [-0.5, first.length - 0.5], showgrid: false },
  };
}

function rowsOf(map) {
  if (map.rows) return map.rows;
  const cells = floats(map.cells), width = map.first.length;
  return (map.rows = map.names.map((_, row) => [...cells.subarray(row * width, (row + 1) * width)]));
}

const sizesOf = (map) => (map.sizes ??= rowsOf(map).flat().filter(isSize));

// A scale turns a row of sizes into colours. `base` is what the row is divided by.
function sizeScale(maps) {
  const sizes = maps.flatMap(sizesOf);
  const high = sizes.length ? Math.ceil(Math.log10(most(sizes))) : 0;
  const low = Math.min(high - 2, Math.floor(Math.log10(least(sizes))));
  // A few wild cells must not take all the colours. They get those of the ends.
  const middle = Math.round(Math.log10(median(sizes) ?? 1));
  const ends = [Math.max(low, middle - 10), Math.min(high, middle + 7)];
  const stride = Math.ceil((ends[1] - ends[0]) / 6), strides = Math.ceil((ends[1] - ends[0]) / stride);
  ends[0] = ends[1] - stride * strides;
  const labels = range(strides + 1).map((at) => number(10 ** (ends[0] + at * stride)));
  if (ends[0] > low) labels[0] = `≤ ${labels[0]}`;
  if (ends[1] < high) labels[strides] = `≥ ${labels[strides]}`;
  return { colours: SIZE, ends, labels, base: () => 1 };
}

const changeScale = (base, against) => (
  { colours: CHANGE, ends: [-2, 2], labels: ["÷100", "÷10", "same", "×10", "×100"], base, against }
);
const SINCE_START = changeScale((row) => row.find(isSize), "its first value");
const SINCE_CALM = changeScale((row) => {
  const sizes = row.filter(isSize);
  return median(sizes.slice(0, Math.ceil(sizes.length / 2)));
}, "its earlier level");

function scaleKey({ colours, labels }, maps) {
  const has = (test) => maps.some((map) => rowsOf(map).some((row) => row.some(test)));
  const swatches = [[ALARM, "NaN or inf", (x) => !Number.isFinite(x)], [ZERO, "zero", (x) => x == 0]];
  return key(colours, labels, swatches.filter(([, , test]) => has(test)));
}

function heatMap(run, map, scale, what, onpick) {
  const [shared, names] = shortened(map.names), count = names.length;
  const rowHeight = Math.max(3, Math.min(18, Math.floor(330 / count)));
  const sizes = sizesOf(map);
  const span = sizes.length && `${what} from ${number(least(sizes))} to ${number(most(sizes))}`;
  const subtitle = [shared && `in ${shared.slice(0, -1)}`, span].filter(Boolean).join(", ");
  return chart(map.prefix + KINDS[map.kind], subtitle, count * rowHeight + 46, () => {
    const rows = rowsOf(map), bases = rows.map(scale.base);
    const stride = Math.ceil(Math.max(13 / rowHeight, count / NAMES_IN_A_MAP));
    const blamed = run.findings.map((finding) => rowFor(map, finding, finding.where[0])).filter((row) => row >= 0);
    const named = [];
    const consider = (row) => named.every((other) => Math.abs(other - row) >= stride) && named.push(row);
    [...blamed, 0, count - 1, ...range(count)].forEach(consider);
    const label = (row) => {
      const text = escaped(clipped(names[row]));
      return blamed.includes(row) ? `<b><span style="color:${ALARM}">${text}</span></b>` : text;
    };
    const layer = (colours, [zmin, zmax], level) => ({
      type: "heatmap", z: rows.map((row, at) => row.map((value) => level(value, bases[at]))),
      zmin, zmax, colorscale: stops(colours), showscale: false,
    });
    const traces = [layer(scale.colours, scale.ends, (x, base) => (isSize(x) ? Math.log10(x / base) : null))];
    if (rows.some((row) => row.some((x) => !isSize(x) && x != ABSENT))) {
      traces.push(layer([ZERO, ALARM], [0, 1], (x) => (x == 0 ? 0 : Number.isFinite(x) ? null : 1)));
    }
    const widest = most(named.map((row) => ruler.measureText(clipped(names[row])).width));
    return {
      traces,
      layout: {
        ...stepAxis(run, map), margin: { l: 12 + widest },
        yaxis: { tickvals: named, ticktext: named.map(label), range: [count - 0.5, -0.5], showgrid: false },
      },
      describe: ({ x, y }) => {
        const value = rows[y][x], merged = map.first[x] != map.last[x] ? "largest " : "";
        const ratio = scale.against && isSize(value) ? `, ${number(value / bases[y])} times ${scale.against}` : "";
        const said = value == ABSENT ? "not logged" : `${merged}${what} ${number(value)}${ratio}`;
        return `${map.tags?.[y] ?? map.prefix + map.names[y]}\n${stepsOf(map, x)}: ${said}`;
      },
      onclick: onpick && (({ y }) => onpick(map.tags[y])),
    };
  });
}

// Distributions

async function unpacked(text) {
  const stream = new Blob([bytes(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const all = new Uint8Array(await new Response(stream).arrayBuffer()), end = all.indexOf(10);
  const [first, last, broken, lowest] = JSON.parse(new TextDecoder().decode(all.subarray(0, end)));
  const levels = all.subarray(end + 1), width = first.length;
  const rows = range(levels.length / width).map((row) => [...levels.subarray(row * width, (row + 1) * width)]);
  return { first, last, broken, lowest, rows };
}

// Decades above 1e-12, with the value's sign. A band in the middle holds all that is smaller.
const signedLog = (value) => Math.sign(value) * (Math.log10(Math.abs(value)) + 12.6);

function distribution(run, tag, runs) {
  const packed = (one) => one.maps.map((map) => map.distributions[map.tags.indexOf(tag)]).find(Boolean);
  if (!packed(run)) return div("note", "This run has no histograms of it.");
  return chart(tag, "", 480, async () => {
    const all = await Promise.all(runs.filter(packed).map((one) => unpacked(packed(one))));
    const own = all[runs.filter(packed).indexOf(run)], [top, perDecade] = data.levels;
    const edgesOf = ({ lowest, rows }) => data.rowEdges.slice(lowest, lowest + rows.length + 1);
    const edges = edgesOf(own), reach = most([3e5, ...all.flatMap(edgesOf).map(Math.abs)]);
    const end = signedLog(reach) + 0.6, stride = reach > 1e9 ? 4 : 2;
    const powers = range(33).map((at) => at - 12).filter((power) => power % stride == 0 && power > -12);
    const ticks = powers.flatMap((power) => [10 ** power, -(10 ** power)]);
    const layout = stepAxis(run, own);
    for (const [limit, name] of FLOAT16) {
      for (const y of [signedLog(limit), signedLog(-limit)]) {
        const line = { color: "#7b8794", width: 1, dash: "dash" };
        layout.shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line });
      }
      layout.annotations.push({
        xref: "paper", x: 1, xanchor: "left", y: signedLog(limit), align: "left", showarrow: false,
        text: `float16's<br>${name}`, font: { size: 10 },
      });
    }
    return {
      traces: [{
        type: "heatmap", y: edges.map(signedLog), z: own.rows.map((row) => row.map((level) => level || null)),
        zmin: top - 4.5 * perDecade, zmax: top - 0.5 * perDecade, colorscale: stops(SHARE), showscale: false, hoverongaps: false,
      }, {
        x: own.broken, y: own.broken.map(() => end - 0.4), mode: "markers", marker: { color: ALARM, symbol: "x", size: 7 },
      }],
      layout: {
        ...layout, margin: { r: 90 },
        yaxis: { range: [-end, end], tickvals: [0, ...ticks.map(signedLog)], ticktext: ["0", ...ticks.map(number)] },
      },
      describe: ({ curveNumber, pointIndex, x, z }) => {
        if (curveNumber) return `${tag}\n${stepsOf(own, x)}: NaN or infinite values`;
        const share = Number((100 * 10 ** ((z - top) / perDecade)).toPrecision(1)), row = pointIndex[0];
        return `${tag}\n${stepsOf(own, x)}: about ${number(share)}% from ${number(edges[row])} to ${number(edges[row + 1])}`;
      },
    };
  });
}

// Sections

const troubled = data.runs.filter((run) => run.findings.length);
const state = {
  runs: new Set([...new Set([...troubled, ...data.runs])].slice(0, RUNS_AT_FIRST)),
  scale: "size", tag: null, incident: new Map(),
};
const sections = Object.fromEntries(
  ["findings", "curves", "incidents", "layers", "distribution"].map((id) => [id, element("section", { id })]),
);
const shownRuns = () => data.runs.filter((run) => state.runs.has(run));

function fill(id, ...children) {
  for (const plot of sections[id].querySelectorAll(".plot")) {
    waiting.unobserve(plot);
    Plotly.purge(plot);
  }
  sections[id].replaceChildren(...children.filter((child) => child));
  sections[id].hidden = !sections[id].children.length;
}

// One run's charts flow across the page. Several runs get a column each, with like beside like.
function sideBySide(chartsOf) {
  const runs = shownRuns(), columns = runs.map(chartsOf);
  if (runs.length == 1) return div("grid wraps", ...columns[0]);
  const grid = div("grid");
  columns.forEach((charts, at) => {
    [element("h3", { className: "run" }, runs[at].name), ...charts].forEach((one, row) => {
      if (!one) return;
      one.style.gridArea = `${row + 1} / ${at + 1}`;
      grid.append(one);
    });
  });
  return grid;
}

// The tag whose histograms show most of what a finding blames.
function tagFor(run, finding, name) {
  const onGradients = ["spike", "vanishing", "underflow"].includes(finding.kind);
  const order = onGradients ? ["grads", "activations"] : ["activations", "weights"];
  const maps = [...order.flatMap((kind) => run.maps.filter((map) => map.kind == kind)), ...run.maps];
  return maps.map((map) => map.tags[rowFor(map, finding, name)]).find(Boolean);
}

function pick(tag) {
  state.tag = tag;
  showDistribution();
  sections.distribution.scrollIntoView({ behavior: "smooth" });
}

function card(run, finding, at) {
  const names = finding.where.slice(0, NAMES_IN_A_FINDING).map((name) => {
    const tag = tagFor(run, finding, name);
    const onclick = () => (toggle(run, true), pick(tag));
    return tag ? element("button", { onclick }, name) : `${name}\u2003`;
  });
  const more = finding.where.length - names.length;
  const when = finding.place === null ? `step ${finding.step}`
    : `watch's step ${finding.step} (near ${finding.place.toLocaleString("en")} on the run's own curves)`;
  const head = `${data.runs.length > 1 ? `${run.name} ` : ""}#${at + 1} ${finding.kind.replace("_", " ")}, ${when}`;
  const [seen] = finding.message.match(/^.*?(\. |$)/s);
  const where = names.length && element("span", { className: "where" }, "Where:\u2002", ...names, more > 0 && `and ${more} more`);
  return div("finding", element("b", {}, head), seen, div("advice", finding.message.slice(seen.length), " ", where));
}

function showFindings() {
  const each = Math.max(1, Math.floor(FINDINGS_AT_FIRST / troubled.length));
  const byRun = troubled.map((run) => run.findings.map((finding, at) => card(run, finding, at)));
  const cards = byRun.slice(0, FINDINGS_AT_FIRST).flatMap((own) => own.splice(0, each)), rest = byRun.flat();
  const calm = shownRuns().filter((run) => !run.findings.length);
  fill("findings", ...cards,
    rest.length && element("details", {}, element("summary", {}, `More findings (${rest.length})`), ...rest),
    ...calm.map((run) => div(run.checked ? "calm checked" : "calm", data.runs.length > 1 && `${run.name}: `, run.verdict)));
}

function showCurves() {
  const titles = Object.entries({ losses: "Loss", norms: "Gradient norm", rates: "Learning rate" });
  const grid = sideBySide((run) => titles.map(([group, title]) => curves(run, group, title, shownRuns())));
  if (state.runs.size == 1) grid.style.gridTemplateColumns = "repeat(auto-fit, minmax(340px, 1fr))";
  fill("curves", grid.querySelector(".plot") && grid);
}

function showIncidents() {
  const chosen = (run) => run.incidents[state.incident.get(run) ?? 0];
  const maps = shownRuns().flatMap((run) => chosen(run)?.maps ?? []);
  if (!maps.length) return fill("incidents");
  const menus = shownRuns().filter((run) => run.incidents.length > 1).map((run) => {
    const name = state.runs.size > 1 ? `${run.name}: ` : "";
    const options = run.incidents.map((one, at) => [at, `${name}${one.prefix}steps ${one.first} to ${one.last}`]);
    return menu("Incident", options, state.incident.get(run), (at) => (state.incident.set(run, at), showIncidents()));
  });
  fill("incidents",
    bar("The steps before the incident", ...menus, note("Each layer's norm against its own earlier level"), scaleKey(SINCE_CALM, maps)),
    sideBySide((run) => chosen(run)?.maps.map((map) => heatMap(run, map, SINCE_CALM, "norm")) ?? []));
}

function showLayers() {
  const maps = shownRuns().flatMap((run) => run.maps), slot = (map) => `${map.kind} ${map.prefix}`;
  if (!maps.length) return fill("layers");
  const scale = state.scale == "size" ? sizeScale(maps) : SINCE_START, slots = [...new Set(maps.map(slot))];
  const options = [["size", "Root mean square"], ["change", "Change since the first step"]];
  fill("layers",
    bar("Layers", menu("Colour", options, state.scale, (value) => ((state.scale = value), showLayers())),
      scaleKey(scale, maps), note("The first layer is on top. Click a row for its distribution.")),
    sideBySide((run) => slots.map((wanted) => {
      const map = run.maps.find((one) => slot(one) == wanted);
      return map && heatMap(run, map, scale, "RMS", pick);
    })));
}

function showDistribution() {
  const runs = shownRuns(), tags = [...new Set(runs.flatMap((run) => run.maps.flatMap((map) => map.tags)))];
  if (!tags.length) return fill("distribution");
  if (!tags.includes(state.tag)) {
    const blamed = runs.flatMap((run) => run.findings.flatMap((one) => one.where.slice(0, 1).map((name) => tagFor(run, one, name))));
    state.tag = blamed.find(Boolean) ?? tags[0];
  }
  const choice = menu("Tensor", tags.map((tag, at) => [at, tag]), tags.indexOf(state.tag), (at) => {
    state.tag = tags[at];
    showDistribution();
    sections.distribution.querySelector("select").focus({ preventScroll: true });
  });
  fill("distribution",
    bar("Distribution", choice, note("Share of the values"), key(SHARE, ["≤ 0.003%", "0.3%", "≥ 30%"], [])),
    sideBySide((run) => [distribution(run, state.tag, runs)]));
}

const boxes = new Map(data.runs.map((run) => [run, element("input", {
  type: "checkbox", checked: state.runs.has(run), onchange: ({ target }) => toggle(run, target.checked),
})]));

function toggle(run, shown) {
  boxes.get(run).checked = shown;
  if (shown == state.runs.has(run)) return;
  state.runs[shown ? "add" : "delete"](run);
  showAll();
}

function showAll() {
  [showFindings, showCurves, showIncidents, showLayers, showDistribution].forEach((show) => show());
}

const [only] = data.runs.length == 1 ? data.runs : [];
document.title = `${only?.name ?? data.title} - fastev report`;
document.body.append(
  div("bar", element("h1", {}, only?.name ?? data.title), only?.steps && note(`steps ${only.steps.join(" to ")}`)),
  only ? "" : element("div", { id: "runs", className: "bar" }, ...data.runs.map((run) => element("label", {}, boxes.get(run), run.name))),
  ...Object.values(sections), tip,
);
showAll();
