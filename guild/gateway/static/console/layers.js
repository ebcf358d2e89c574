// Arranges a graph in columns, so that no arrow passes through a box. It knows nothing of pixels.

const SWEEPS = 4;

/** Splits a graph into its connected parts, the largest first. Each has its `ids` and its `arrows`. */
export function connectedParts(ids, arrows) {
  const partOf = new Map(ids.map((id) => [id, { ids: [id], arrows: [] }]));
  for (const { source, target } of arrows) {
    const [kept, joined] = [partOf.get(source), partOf.get(target)];
    if (kept === joined) continue;
    kept.ids.push(...joined.ids);
    for (const id of joined.ids) partOf.set(id, kept);
  }
  for (const arrow of arrows) partOf.get(arrow.source).arrows.push(arrow);
  return [...new Set(partOf.values())].sort((a, b) => b.ids.length - a.ids.length);
}

/** A box stands to the right of those that point at it, except where that would close a cycle. */
function columnNumbers(ids, arrows) {
  const [leaving, arriving] = ["source", "target"].map((end) => Map.groupBy(arrows, (arrow) => arrow[end]));
  const [seen, order] = [new Set(), []];
  const visit = (id) => {
    if (seen.has(id)) return;
    seen.add(id);
    for (const { target } of leaving.get(id) ?? []) visit(target);
    order.unshift(id);
  };
  // Answers flow back to a user proxy, so it would not otherwise be taken for a start.
  const proxies = arrows.filter((arrow) => arrow.kind === "default").map((arrow) => arrow.source);
  [...proxies, ...ids.filter((id) => !arriving.has(id)), ...ids].forEach(visit);
  const numbers = new Map();
  for (const id of order) {
    numbers.set(id, Math.max(-1, ...(arriving.get(id) ?? []).map(({ source }) => numbers.get(source) ?? -1)) + 1);
  }
  return numbers;
}

/** Fewer arrows cross when each slot stands near its neighbours in the column beside it. */
function untangle(columns) {
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const [side, inTurn] = sweep % 2 ? ["right", columns.toReversed()] : ["left", columns];
    for (const column of inTurn) {
      const pull = ({ [side]: others, place }) =>
        others.length ? others.reduce((sum, other) => sum + other.place, 0) / others.length : place;
      column.sort((a, b) => pull(a) - pull(b));
      column.forEach((slot, index) => (slot.place = (index + 0.5) / column.length));
    }
  }
}

/**
 * Gives `columns` of slots, and for each arrow a route: its slots from left to right. A slot with an `id`
 * holds a box. One without is a lane, which an arrow has to itself in a column that it only passes.
 */
export function arrange({ ids, arrows }) {
  const numbers = columnNumbers(ids, arrows);
  const columns = [];
  const addSlot = (column, id) => {
    const slot = { id, column, place: 0, left: [], right: [] };
    (columns[column] ??= []).push(slot);
    return slot;
  };
  const boxes = new Map(ids.toSorted().map((id) => [id, addSlot(numbers.get(id), id)]));
  const routes = arrows.map((arrow) => {
    const [first, last] = [boxes.get(arrow.source), boxes.get(arrow.target)].sort((a, b) => a.column - b.column);
    const slots = [first];
    for (let column = first.column + 1; column <= last.column; column++) {
      const slot = column === last.column ? last : addSlot(column);
      slot.left.push(slots.at(-1));
      slots.at(-1).right.push(slot);
      slots.push(slot);
    }
    return { arrow, slots, backward: first.id !== arrow.source };
  });
  untangle(columns);
  return { columns, routes };
}
