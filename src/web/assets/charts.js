// Charts that stretch to their card. Labels are HTML, so that they keep their size.

import { h, svg } from "./dom.js";

const HEIGHT = 100;
/** The foot of a logarithmic scale. */
const LEAST = 0.1;

/**
 * The least round number whose half is round too.
 * @param {number} value @returns {number}
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  const steps = power === 1 ? [2, 4, 6, 8, 10] : [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10];
  return steps.map((step) => step * power).find((top) => top >= value) ?? value;
}

/** @typedef {{label: string, format: (value: number) => string, axis: string[], limit?: number, unit?: number}} Frame */

/** @param {Frame} frame @param {number} width @param {number[]} scale @param {Child} shapes @returns {HTMLElement} */
function chart({ label, format, axis, limit }, width, scale, shapes) {
  const rule = (/** @type {number} */ y, /** @type {string} */ name) =>
    svg("line", { x1: 0, x2: width, y1: y, y2: y, class: name });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    [0, HEIGHT / 2, HEIGHT].map((y) => rule(y, "grid")),
    shapes,
    limit !== undefined && rule(HEIGHT * (1 - limit / scale[0]), "limit"),
  );
  const labels = (/** @type {string} */ name, /** @type {string[]} */ texts) =>
    h(
      "div",
      { class: name, "aria-hidden": "true" },
      texts.map((text) => h("span", {}, text)),
    );
  return h(
    "div",
    { class: "chart" },
    labels(
      "y",
      scale.map((value) => (value ? format(value) : "0")),
    ),
    plot,
    labels("x", axis),
  );
}

/** @param {number} x @param {string} title @returns {SVGElement} */
function hoverColumn(x, title) {
  return svg("rect", { x, width: 1, height: HEIGHT, class: "hover" }, svg("title", {}, title));
}

/**
 * Stacked bars, from the right edge if there are fewer than `width`.
 * @param {Frame} frame @param {Bar[]} bars @param {number} width
 */
export function barChart(frame, bars, width) {
  const total = (/** @type {Bar} */ bar) => bar.parts.reduce((sum, part) => sum + part.value, 0);
  const { limit = 0, unit = 1 } = frame;
  const top = unit * roundUp(Math.max(limit, ...bars.map(total)) / unit);
  const shapes = bars.map((bar, index) => {
    const x = width - bars.length + index;
    let y = HEIGHT;
    const parts = bar.parts
      .filter((part) => part.value > 0)
      .map((part) => {
        // One failure among thousands must still show.
        const height = Math.max(2, (HEIGHT * part.value) / top);
        y -= height;
        return svg("rect", { x: x + 0.14, y, width: 0.72, height, class: `bar ${part.tone}` });
      });
    return svg(bar.href ? "a" : "g", { href: bar.href, tabindex: bar.href && -1 }, parts, hoverColumn(x, bar.title));
  });
  return chart(frame, width, [top, top / 2, 0], shapes);
}

/**
 * One line for each tone, broken where a point has no values. The scale is logarithmic, so one spike flattens nothing.
 * @param {Frame} frame @param {{title: string, values: number[] | null}[]} points @param {string[]} tones @param {number} width
 */
export function lineChart(frame, points, tones, width) {
  const decades = (/** @type {number} */ value) => Math.log10(Math.max(1, value / LEAST));
  const half = Math.max(1, Math.ceil(decades(Math.max(0, ...points.flatMap((point) => point.values ?? []))) / 2));
  const left = width - points.length;
  const lines = tones.map((tone, series) => {
    const steps = points.map(({ values }, index) => {
      if (!values) return "";
      const at = `${left + index + 0.5},${(HEIGHT * (1 - decades(values[series]) / (2 * half))).toFixed(1)}`;
      return points[index - 1]?.values ? `L${at}` : `M${at}h0.01`;
    });
    return svg("path", { d: steps.join(""), class: `line ${tone}` });
  });
  return chart(
    frame,
    width,
    [LEAST * 100 ** half, LEAST * 10 ** half, LEAST],
    [lines, points.map((point, index) => hoverColumn(left + index, point.title))],
  );
}

/** @param {[string, string][]} entries Each is a tone and its meaning. @returns {HTMLElement} */
export function legend(entries) {
  return h(
    "span",
    { class: "legend" },
    entries.map(([tone, label]) => h("span", {}, h("i", { class: tone }), label)),
  );
}
