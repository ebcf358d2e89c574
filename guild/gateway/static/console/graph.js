// Draws a guild from left to right, with each agent's backlog in its box.

import { byId } from "../dom.js";
import { arrange, connectedParts } from "./layers.js";
import { offer, toneOf, update } from "./parts.js";

const [WIDTH, LINE, PADDING, GAP_X, GAP_Y, LANE, BACK_OFFSET] = [150, 15, 7, 48, 10, 2, 8];
/** A name goes on in the next line after this many characters, and after a separator if there is one. */
const NAME_LINES = /.{1,19}$|.{4,18}[_.\-/ ]|.{19}/gu;
const compact = new Intl.NumberFormat("en", { notation: "compact" });

/** Every pair seen since the page loaded, so that the graph keeps its shape when traffic pauses. */
const flows = new Map();
const focus = byId("graph-focus");
let latest = null;

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** The box with the lines of its text, and a tone that tells of the worst that is wrong with it. */
function describe(box, { agents, stuck }) {
  const lines = box.label.match(NAME_LINES) ?? [];
  const agent = agents.find(({ id }) => `agent:${id}` === box.id);
  if (!agent) return { ...box, lines, note: box.kind, tone: "calm" };
  const listed = stuck.find((each) => each.kind !== "waiting" && each.agent.split("/")[0] === agent.id);
  const [trouble, tone] = [
    [!agent.workers && "no worker", "bad"],
    [agent.parked && "parked", "bad"],
    [listed?.kind, toneOf(listed?.kind)],
    [agent.retrying && "retrying", "wary"],
    [agent.dead_letters && `${compact.format(agent.dead_letters)} dead`, "wary"],
  ].find(([applies]) => applies) ?? ["", "good"];
  const note = [trouble, `backlog ${compact.format(agent.backlog)}`].filter(Boolean).join(" · ");
  return { ...box, lines, note, tone };
}

/** Gives each slot its place, with every column centred, and returns the size of the whole. */
function measure(columns, boxes) {
  for (const slot of columns.flat())
    slot.height = slot.id ? (boxes.get(slot.id).lines.length + 1) * LINE + 2 * PADDING : LANE;
  const heights = columns.map((column) => column.reduce((sum, slot) => sum + slot.height + GAP_Y, -GAP_Y));
  const height = Math.max(...heights);
  columns.forEach((column, index) => {
    let y = (height - heights[index]) / 2;
    for (const slot of column) {
      Object.assign(slot, { x: index * (WIDTH + GAP_X), y });
      y += slot.height + GAP_Y;
    }
  });
  return [columns.length * (WIDTH + GAP_X) - GAP_X, height];
}

function drawBox({ x, y, height }, { id, kind, label, description, lines, note, tone }) {
  const text = (content, row, className) =>
    svg("text", { class: className, x: WIDTH / 2, y: PADDING + (row + 0.75) * LINE }, content);
  return svg(
    "g",
    { class: `${kind} ${tone}`, transform: `translate(${x} ${y})`, "data-id": id },
    svg("title", {}, [label, description].filter(Boolean).join(": ")),
    svg("rect", { width: WIDTH, height, rx: kind === "agent" ? 8 : 20 }),
    ...lines.map((line, row) => text(line, row, "label")),
    text(note, lines.length, "note"),
  );
}

/** An arrow curves only between columns. One that leads back runs a little lower than its opposite. */
function drawArrow({ arrow, slots, backward }) {
  const level = (slot) => slot.y + slot.height / 2 + (backward && slot.id ? BACK_OFFSET : 0);
  const pieces = slots.slice(1).map((slot, index) => {
    const middle = slot.x - GAP_X / 2;
    return `C${middle} ${level(slots[index])} ${middle} ${level(slot)} ${slot.x} ${level(slot)}${slot.id ? "" : `h${WIDTH}`}`;
  });
  const d = `M${slots[0].x + WIDTH} ${level(slots[0])}${pieces.join("")}`;
  const tip = { [backward ? "marker-start" : "marker-end"]: "url(#tip)" };
  return svg("path", { class: `arrow ${arrow.kind}`, d, ...tip }, svg("title", {}, arrow.told));
}

function drawPart(part, boxes) {
  const { columns, routes } = arrange(part);
  const [width, height] = measure(columns, boxes).map((size) => size + 2);
  const told = part.arrows.map((arrow) => arrow.told).join(". ") || boxes.get(part.ids[0]).label;
  const placed = columns.flat().filter((slot) => slot.id);
  const picture = svg(
    "svg",
    { viewBox: `-1 -1 ${width} ${height}`, width, role: "img", "aria-label": told },
    ...routes.map(drawArrow),
    ...placed.map((slot) => drawBox(slot, boxes.get(slot.id))),
  );
  picture.style.minWidth = `${Math.round(width * 0.8)}px`;
  return picture;
}

function tipMarker() {
  const shape = { viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6 };
  const marker = svg(
    "marker",
    { id: "tip", orient: "auto-start-reverse", ...shape },
    svg("path", { d: "M0 0 8 4 0 8z" }),
  );
  return svg("svg", { class: "definitions", "aria-hidden": true }, marker);
}

function draw() {
  const { drawing, status } = latest;
  const boxes = new Map(Object.values(drawing.boxes).map((box) => [box.id, describe(box, status)]));
  const chosen = boxes.has(focus.value) ? focus.value : "";
  offer(focus, new Map([["", "Whole guild"], ...[...boxes].map(([id, box]) => [id, box.label])]), chosen);
  const arrows = [...drawing.arrows, ...flows.values()]
    .filter(({ source, target }) => source !== target && boxes.has(source) && boxes.has(target))
    .filter(({ source, target }) => !chosen || chosen === source || chosen === target)
    .map((arrow) => {
      const [from, to] = [arrow.source, arrow.target].map((id) => boxes.get(id).label);
      return { ...arrow, told: `${from} to ${to}: ${arrow.label || arrow.kind}` };
    });
  const ids = chosen ? new Set([chosen, ...arrows.flatMap(({ source, target }) => [source, target])]) : boxes.keys();
  const frame = byId("graph");
  update(frame, tipMarker(), ...connectedParts([...ids], arrows).map((part) => drawPart(part, boxes)));
  byId("graph-hint").hidden = frame.scrollWidth <= frame.clientWidth;
}

export function showGraph(overview) {
  for (const [from, to] of overview.flows) {
    flows.set(`${from} ${to}`, { source: `agent:${from}`, target: `agent:${to}`, kind: "flow", label: "traffic" });
  }
  latest = overview;
  draw();
}

focus.onchange = draw;
byId("graph").onclick = ({ target }) => {
  const id = target.closest("[data-id]")?.dataset.id;
  if (!id) return;
  focus.value = id === focus.value ? "" : id;
  draw();
};
