// Draws every chart to fit its container: a screen, a phone or paper, light or dark.

const PAPER_WIDTH = 680; // what A4 leaves between the margins
const CONFIG = { displayModeBar: false, showTips: false };
const root = document.documentElement;
const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

function buildTheme() {
  const axis = { automargin: true, gridcolor: colour("rule"), zerolinecolor: colour("axis"), title: { standoff: 10 } };
  return {
    layout: {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("soft") },
      paper_bgcolor: colour("card"),
      plot_bgcolor: colour("card"),
      margin: { l: 10, r: 20, t: 10, b: 10 },
      hovermode: "x unified",
      hoverlabel: { namelength: 30, bgcolor: colour("card"), bordercolor: colour("axis"), font: { color: colour("ink") } },
      bargap: 0.3,
      xaxis: { ...axis, showgrid: false, ticks: "outside", tickcolor: colour("axis") },
      yaxis: { ...axis, ticklabelstandoff: 6 },
    },
  };
}

// Names come escaped, since plotly.js reads some HTML in them.
const unescapeName = (name) => name.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");

// On an axis, a long name would squeeze the bars. The tooltip and the tables have it whole.
function truncateTicks(traces, width) {
  const maxLength = Math.floor(width / 14);
  const tickvals = [...new Set(traces.flatMap((trace) => trace.y))];
  const truncate = (name) => (name.length > maxLength ? `${name.slice(0, maxLength / 2)}…${name.slice(-maxLength / 2)}` : name);
  const ticktext = tickvals.map((name) => truncate(unescapeName(name)).replaceAll("&", "&amp;").replaceAll("<", "&lt;"));
  return { tickvals, ticktext };
}

class Chart {
  #boxes = new Map(); // by the trace's name
  #drawnAs = "";

  constructor(figure) {
    this.figure = figure;
    this.plot = figure.querySelector(".plot");
    const data = JSON.parse(figure.querySelector("script").textContent);
    this.content = figure.id === "forecasts" ? setUpPicker(figure, data, () => this.draw()) : () => data;
    // plotly.js would take a swipe for a zoom. A tap still arrives, as a click.
    this.plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  }

  get width() {
    return root.classList.contains("paper") ? PAPER_WIDTH : this.plot.clientWidth;
  }

  fit() {
    const isCollapsed = this.figure.closest("details:not([open])");
    if (!isCollapsed && this.#drawnAs !== `${this.width} ${colour("ink")}`) return this.draw();
  }

  draw() {
    const [width, ink] = [this.width, colour("ink")];
    const replaceTextColour = (key, value) => (key === "color" && value === INK ? ink : value);
    const [traces, layout] = JSON.parse(JSON.stringify(this.content()), replaceTextColour);
    if (layout.showlegend !== false) this.#updateLegend(traces);
    if (traces[0].orientation === "h") Object.assign(layout.yaxis, truncateTicks(traces, width));
    this.#drawnAs = `${width} ${ink}`;
    const size = { width, height: this.plot.clientHeight };
    return Plotly.react(this.plot, traces, { ...layout, ...size, template: buildTheme(), showlegend: false }, CONFIG);
  }

  // In place of plotly's legend, which no keyboard can reach: a checkbox for each name.
  #updateLegend(traces) {
    const named = traces.filter((trace) => trace.showlegend !== false && trace.x.length);
    for (const { label } of this.#boxes.values()) label.style.display = "none";
    for (const trace of named.filter((each) => !each.fill).concat(named.filter((each) => each.fill))) {
      const key = `${trace.name} ${trace.line?.width}`;
      if (!this.#boxes.has(key)) this.#boxes.set(key, this.#createLegendItem(trace));
      const { label, box, sample } = this.#boxes.get(key);
      label.style.display = "";
      sample.style.color = trace.fillcolor ?? trace.line?.color ?? trace.marker.color;
      trace.visible = box.checked;
    }
  }

  #createLegendItem(trace) {
    const [label, box, sample] = ["label", "input", "i"].map((tag) => document.createElement(tag));
    Object.assign(box, { type: "checkbox", checked: trace.visible !== false, onchange: () => this.draw() });
    sample.classList.toggle("area", Boolean(trace.fill) || trace.type === "bar");
    sample.classList.toggle("point", trace.mode === "markers");
    label.append(box, sample, unescapeName(trace.name));
    this.figure.querySelector(".key").append(label);
    return { label, box, sample };
  }
}

const charts = [...document.querySelectorAll("#forecasts, figure.chart")].map((figure) => new Chart(figure));

// A table that is too wide for the screen becomes a list, with its heading over each figure.
function fitTables() {
  for (const table of document.querySelectorAll("table")) {
    const availableWidth = table.parentNode.clientWidth;
    if (Number(table.dataset.room) === availableWidth) continue; // A phone also resizes as it scrolls.
    table.dataset.room = availableWidth;
    table.classList.remove("stacked");
    table.classList.toggle("stacked", table.offsetWidth > availableWidth + 1);
  }
}

for (const cell of document.querySelectorAll("td + td")) {
  cell.dataset.heading = cell.closest("table").rows[0].cells[cell.cellIndex].textContent;
}

// One chart at a time, so that the first screen can be read while the rest is drawn.
async function fitPage() {
  delete document.body.dataset.drawn;
  fitTables();
  for (const chart of charts) {
    const drawing = chart.fit();
    if (drawing) await drawing.then(() => new Promise((resume) => setTimeout(resume)));
  }
  document.body.dataset.drawn = "true";
}

// A browser lays out the paper as soon as this returns, so nothing here may wait.
let collapsedDetails = [];
function setPrintMode(printing) {
  if (printing === root.classList.contains("paper")) return;
  root.classList.toggle("paper", printing);
  if (printing) collapsedDetails = [...document.querySelectorAll("details:not([open])")];
  for (const details of collapsedDetails) details.open = printing;
  for (const chart of charts) chart.fit();
}

addEventListener("beforeprint", () => setPrintMode(true));
addEventListener("afterprint", () => setPrintMode(false));
for (const media of ["print", "(prefers-color-scheme: dark)"]) matchMedia(media).addEventListener("change", fitPage);
addEventListener("resize", fitPage);
document.addEventListener("toggle", fitPage, { capture: true });
setTimeout(fitPage);
