// Draws each `canvas[data-chart]` with Chart.js, in the colours of the style sheet.

// Loaded with the page: a browser does not retry a later import that met an outage.
import "./vendor/chart.umd.min.js";

const CHARTS = { wins, layers, tradeoff };
const canvasesOf = (root) => root.querySelectorAll("canvas[data-chart]");
const variable = (name, element = document.body) => getComputedStyle(element).getPropertyValue(name);

export function drawCharts(root) {
  if (!canvasesOf(root).length) return;
  Chart.defaults.set({
    animation: false,
    maintainAspectRatio: false,
    color: variable("--muted"),
    borderColor: variable("--line"),
    font: { family: variable("font-family") },
    plugins: { legend: { position: "bottom", labels: { boxWidth: 9, boxHeight: 9, padding: 12 } } },
  });
  for (const canvas of canvasesOf(root)) {
    const data = JSON.parse(canvas.dataset.chart);
    new Chart(canvas, CHARTS[data.kind](data, canvas.parentElement));
  }
}

export function dropCharts(root) {
  for (const canvas of canvasesOf(root)) Chart.getChart(canvas)?.destroy();
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  dropCharts(document);
  drawCharts(document);
});

function colour(hue) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.className = hue;
  const value = variable("--hue", probe);
  probe.remove();
  return value;
}

function duration(us) {
  const [scale, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${Number((us / scale).toPrecision(3))} ${unit}`;
}

/** Stacked bars, one for each label, with a note at its right. */
function bars({ labels, notes }, datasets, x, tooltip) {
  const row = { type: "category", labels, grid: { display: false }, border: { display: false } };
  function shortened(index) {
    const most = this.chart.width < 500 ? 19 : 28;
    return labels[index].length > most ? `${labels[index].slice(0, most - 1)}…` : labels[index];
  }
  // Chart.js would give the labels a quarter of the width at most, and cut off their beginnings.
  function widen(axis) {
    axis.ctx.font = `${Chart.defaults.font.size}px ${Chart.defaults.font.family}`;
    axis.width = 14 + Math.max(...axis.ticks.map(({ label }) => axis.ctx.measureText(label).width));
  }
  return {
    type: "bar",
    data: { labels, datasets },
    options: {
      indexAxis: "y",
      interaction: { mode: "index", axis: "y", intersect: false },
      scales: {
        x: { stacked: true, border: { display: false }, ...x },
        y: { ...row, stacked: true, afterFit: widen, ticks: { autoSkip: false, color: variable("--ink"), callback: shortened } },
        notes: { ...row, axis: "y", position: "right", offset: true, ticks: { autoSkip: false, callback: (i) => notes[i] } },
      },
      plugins: { tooltip: { filter: (item) => item.raw, callbacks: { label: tooltip } } },
    },
  };
}

function wins(data, frame) {
  frame.style.height = `${40 + 28 * data.labels.length}px`;
  const totals = data.labels.map((_, row) => data.series.reduce((sum, s) => sum + s.data[row], 0));
  const datasets = data.series.map(({ label, hue, data: counts }) => ({
    label,
    counts,
    data: counts.map((count, row) => count && count / totals[row]),
    backgroundColor: colour(hue),
    barThickness: 16,
  }));
  const x = { max: 1, ticks: { stepSize: 0.25, callback: (share) => `${100 * share}%` } };
  const config = bars(data, datasets, x, ({ dataset, dataIndex }) =>
    `${dataset.label}: ${dataset.counts[dataIndex]} of ${totals[dataIndex]}`);
  config.options.plugins.legend = { display: false };
  return config;
}

function layers(data, frame) {
  frame.style.height = `${90 + 30 * data.labels.length}px`;
  const datasets = data.series.map(({ label, hue, data }) => (
    { label, data, backgroundColor: colour(hue), stack: "ours", barPercentage: 1 }));
  if (data.baseline.some(Boolean)) {
    const backgroundColor = `${colour("hue-baseline")}80`;
    datasets.push({ label: "cuDNN's first choice", data: data.baseline, backgroundColor, stack: "cuDNN", barPercentage: 0.6 });
  }
  const x = { ticks: { maxTicksLimit: 7, maxRotation: 0, callback: (us) => (us ? duration(us) : "0") } };
  return bars(data, datasets, x, ({ dataset, raw }) => `${dataset.label}: ${duration(raw)}`);
}

/** Both axes are logarithmic. No workspace, which has no logarithm, gets a place at the left. */
function tradeoff({ points, floor_us }) {
  const powers = points.filter((p) => p.workspace_bytes).map((p) => Math.log2(p.workspace_bytes));
  const [least, most] = powers.length ? [Math.min(...powers), Math.max(...powers)] : [10, 20];
  const step = Math.max(1, Math.ceil((most - least) / 5));
  const zero = Math.floor(least / step) * step - step;
  const marks = Array.from({ length: Math.ceil((most - zero) / step) + 1 }, (_, i) => zero + i * step);
  const [left, right] = [zero - step / 3, marks.at(-1) + step / 3];
  const placed = points.map((p) => ({ ...p, x: p.workspace_bytes ? Math.log2(p.workspace_bytes) : zero, y: p.time_us }));
  const ink = variable("--ink");

  const datasets = [...new Set(placed.map((p) => p.family))].map((family) => {
    const data = placed.filter((p) => p.family === family);
    return {
      label: family,
      data,
      backgroundColor: `${colour(data[0].hue)}d0`,
      pointStyle: data.map((p) => (p.baseline ? "triangle" : "circle")),
      pointRadius: data.map((p) => (p.baseline ? 8 : p.frontier ? 6 : 3.5)),
      pointHoverRadius: 8,
      pointBorderColor: ink,
      pointBorderWidth: data.map((p) => (p.frontier || p.baseline ? 1.5 : 0)),
    };
  });
  const line = { type: "line", pointRadius: 0, pointHitRadius: 0, pointHoverRadius: 0, pointStyle: "line", borderWidth: 1.5, order: 1 };
  const level = (label, y, borderColor, borderDash) => (
    { ...line, label, data: [{ x: left, y }, { x: right, y }], borderColor, borderDash });
  const frontier = placed.filter((p) => p.frontier).reverse().map(({ x, y }) => ({ x, y }));
  if (frontier.length) {
    const data = [...frontier, { x: right, y: frontier.at(-1).y }];
    datasets.push({ ...line, label: "frontier", data, stepped: true, borderColor: ink });
  }
  const baseline = placed.find((p) => p.baseline);
  if (baseline) datasets.push(level("cuDNN's first choice", baseline.y, colour("hue-baseline"), [2, 3]));
  datasets.push(level("floor", floor_us, variable("--good"), [6, 4]));

  const bytes = (power) => `${2 ** (power % 10)} ${["B", "KiB", "MiB", "GiB", "TiB"][Math.floor(power / 10)]}`;
  const times = [floor_us, ...placed.map((p) => p.y)];
  const [low, high] = [Math.min(...times) / 1.25, Math.max(...times) * 1.25];
  const fixed = (values) => (axis) => (axis.ticks = values.map((value) => ({ value })));
  return {
    type: "scatter",
    data: { datasets },
    options: {
      interaction: { mode: "nearest" },
      scales: {
        x: { min: left, max: right, afterBuildTicks: fixed(marks), ticks: { maxRotation: 0, callback: (x) => (x === zero ? "none" : bytes(x)) } },
        y: { type: "logarithmic", min: low, max: high, afterBuildTicks: fixed(roundTimes(low, high)), ticks: { callback: duration } },
      },
      plugins: {
        legend: { labels: { usePointStyle: true, boxWidth: 7, boxHeight: 7 } },
        tooltip: {
          filter: (item, index) => item.raw.name && index < 3,
          callbacks: { title: () => "", label: ({ raw }) => [...raw.name.match(/.{1,60}/g), raw.note] },
        },
      },
    },
  };
}

/** At most ten round values between two bounds, spaced for a logarithmic axis. */
function roundTimes(low, high) {
  const decades = Array.from({ length: 13 }, (_, power) => 10 ** (power - 1));
  const within = (steps) => decades.flatMap((d) => steps.map((s) => s * d)).filter((v) => low <= v && v <= high);
  return [[1, 1.5, 2, 3, 4, 5, 7], [1, 2, 5], [1, 3]].map(within).find((v) => v.length <= 10) ?? within([1]);
}
