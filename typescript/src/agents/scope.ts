/**
 * Tells whose code is running, and whether a handler waits for anything but its calls.
 *
 * The worker may drop a handler that waits for its calls alone, and parks one whose replay lacks a call. It must
 * do neither while a timer or a read of the handler's own may yet move it on. So those are counted.
 */

import { AsyncLocalStorage, createHook } from "node:async_hooks";

export interface HandlerScope {
  /** Its timers, sockets and requests to the system, by async id. */
  readonly resources: Set<number>;
  /** The last of those has gone. */
  quiet(): void;
}

export interface StepScope {
  readonly step: string;
  readonly run: number;
  readonly call: number;
}

export const scope = new AsyncLocalStorage<HandlerScope | StepScope | undefined>();

// These run before the event loop goes on, and so before any report.
const INSTANT = new Set(["PROMISE", "TickObject", "Microtask"]);
const owners = new Map<number, HandlerScope>();

// A hook for `destroy` makes Node track every promise, so it is on only while there is something to watch.
const ends = createHook({
  destroy(id) {
    const owner = owners.get(id);
    if (!owner) return;
    forget(id);
    if (owner.resources.delete(id) && !owner.resources.size) owner.quiet();
  },
});

const starts = createHook({
  init(id, type) {
    if (INSTANT.has(type)) return;
    const owner = scope.getStore();
    if (!owner || "step" in owner) return;
    owner.resources.add(id);
    owners.set(id, owner);
    ends.enable();
  },
});

export function watchResources(): void {
  // Node opens these on first use. The handler that printed first would seem to wait for them for ever.
  void [process.stdout, process.stderr];
  starts.enable();
}

/** Stop counting for a handler that has ended. */
export function release(owner: HandlerScope): void {
  for (const id of owner.resources) forget(id);
  owner.resources.clear();
}

function forget(id: number): void {
  owners.delete(id);
  if (!owners.size) ends.disable();
}
