// The chart of forecasts beside what happened, for the series that the reader picks.

const INK = "#1c2430";

// A value is the top three bytes of a float32, which is four characters of base64.
function decodeValues(text, start, count) {
  const bytes = atob(text.slice(4 * start, 4 * (start + count)));
  const float = new DataView(new ArrayBuffer(4));
  return Array.from({ length: count }, (_, index) => {
    for (const byte of [0, 1, 2]) float.setUint8(byte, bytes.charCodeAt(3 * index + byte));
    return Number.isFinite(float.getFloat32(0)) ? float.getFloat32(0) : null;
  });
}

// The slots to draw, cut into runs where an origin does not continue the one before it.
function splitIntoRuns(data, horizon) {
  const slots = [...data.times.keys()];
  if (Number(horizon)) return [slots.filter((slot) => data.horizons[slot] === Number(horizon))];
  const step = (from, to) => Date.parse(`${data.times[to]}Z`) - Date.parse(`${data.times[from]}Z`);
  const runs = [];
  let previous = null;
  for (const slot of horizon === "all" ? slots : data.newest) {
    const newOrigin = data.horizons[slot] < data.horizons[previous];
    const gap = step(previous, slot);
    if (previous === null || (newOrigin && (gap < 0 || gap > 1.5 * step(0, 1)))) runs.push([]);
    runs.at(-1).push(slot);
    previous = slot;
  }
  return runs;
}

function buildForecastTraces(data, series, horizon) {
  const slots = data.times.length;
  const layers = 1 + data.models.length + (data.interval ? 2 : 0);
  const layer = (index) => decodeValues(data.values, (series * layers + index) * slots, slots);
  const runs = splitIntoRuns(data, horizon);
  const selectSlots = (values) => runs.flatMap((run) => [...run.map((slot) => values[slot]), null]);
  const line = (name, values, color, width) => ({
    name, x: selectSlots(data.times), y: selectSlots(values), line: { color, width }, marker: { size: 4 },
    mode: runs.flat().length > 100 ? "lines" : "lines+markers",
  });
  const provisional = new Set(data.provisional);
  const actuals = (isProvisional) => layer(0).map((y, slot) => (provisional.has(slot) === isProvisional ? y : null));
  const traces = [line("actual", actuals(false), INK, 1.5)];
  if (actuals(true).some((y) => y !== null)) {
    traces.push({
      ...line("reported so far, not final", actuals(true), INK, 1),
      mode: "markers", marker: { symbol: "circle-open", size: 6, color: INK },
    });
  }
  const models = data.models.map((model, n) => ({
    ...line(model.name, layer(1 + n), model.colour, 1.8), visible: n === 0,
  }));
  const [low, high] = data.interval ? [layer(layers - 2), layer(layers - 1)] : [[]];
  if (!low.some((y) => y !== null)) return [...traces, ...models];

  const formatNumber = (y) => y.toLocaleString("en", { maximumSignificantDigits: 5 });
  const hasBounds = (slot) => low[slot] !== null && high[slot] !== null;
  models[0].text = selectSlots(low.map((y, s) => (hasBounds(s) ? `<br>${data.interval}: ${formatNumber(y)} to ${formatNumber(high[s])}` : "")));
  models[0].hovertemplate = "%{y}%{text}";
  const boundedRuns = runs.map((run) => run.filter(hasBounds));
  const buildOutline = (lower, upper) =>
    boundedRuns.flatMap((run) => [...run.map((s) => lower[s]), ...run.map((s) => upper[s]).reverse(), null]);
  const band = {
    name: `${data.interval} of ${data.models[0].name}`, x: buildOutline(data.times, data.times), y: buildOutline(low, high),
    mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: `${data.models[0].colour}38`, hoverinfo: "skip",
  };
  return [band, ...traces, ...models];
}

// Returns a function that gives the traces and the layout for the current selection.
function setUpPicker(figure, data, redraw) {
  const [series, horizon] = figure.querySelectorAll("select");
  const first = data.total ? 1 : 0;
  if (data.total) series.add(new Option(data.total, 0));
  data.series.forEach((name, index) => series.add(new Option(name, first + index)));
  const overlaps = data.newest.length < data.times.length;
  if (overlaps) horizon.add(new Option("newest forecast of each period", "newest"));
  horizon.add(new Option("all", "all"));
  [...new Set(data.horizons)].sort((a, b) => a - b).forEach((step) => horizon.add(new Option(step)));
  series.parentNode.style.display = series.length > 1 ? "" : "none";
  figure.querySelector(".controls").addEventListener("change", redraw);
  for (const link of document.querySelectorAll("a.series")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      series.value = first + data.series.indexOf(link.textContent);
      redraw();
      figure.scrollIntoView();
      series.focus({ preventScroll: true });
    });
  }
  return () => {
    const traces = buildForecastTraces(data, Number(series.value), horizon.value);
    const times = traces.at(-1).x.filter(Boolean);
    // For a single date, plotly.js would show millisecond ticks.
    const ticks = times.length === 1 ? { tickvals: times, ticktext: [times[0].replace("T00:00", "").replace("T", " ")] } : {};
    return [traces, { xaxis: { type: "date", ...ticks }, yaxis: { title: { text: data.target }, hoverformat: ",.5~r" } }];
  };
}
