/** Runs a step's function when the worker says so, which is only once Redis has recorded the call. */

import { Cancelled, DefinitionError, InvalidMessage, Refused } from "../errors.js";
import { stringify } from "../json.js";
import type { Step } from "./context.js";
import { scope } from "./scope.js";
import { record } from "./wire-errors.js";

export interface StepFunction {
  name: string;
  idempotencyKey: () => string;
  run: (step: Step) => unknown;
  isTransient?: (error: unknown) => boolean;
}

export interface StepAddress {
  run: number;
  call: number;
}

/** A step may outlast its handler, so they are kept apart from the runs. */
export class Steps {
  readonly #running = new Map<string, AbortController>();

  /** Gives the result of the request `step`, as JSON text. */
  async run(address: StepAddress, step: StepFunction | undefined): Promise<string> {
    if (!step) throw new Cancelled("The handler no longer waits for this step.");
    const [key, controller] = [keyOf(address), new AbortController()];
    this.#running.set(key, controller);
    try {
      const given = { signal: controller.signal, idempotencyKey: step.idempotencyKey() };
      return recorded(await scope.run({ ...address, step: step.name }, step.run, given));
    } catch (error) {
      const final = !(step.isTransient ?? isTransient)(error);
      return stringify({ error: record(error), final }, "error");
    } finally {
      // After a timeout, the next attempt may have begun.
      if (this.#running.get(key) === controller) this.#running.delete(key);
    }
  }

  abort(address: StepAddress): void {
    this.#running.get(keyOf(address))?.abort(new Cancelled("The worker has stopped this step."));
    this.#running.delete(keyOf(address));
  }
}

function recorded(result: unknown): string {
  try {
    return result === undefined ? "{}" : `{"value":${stringify(result, "result")}}`;
  } catch (cause) {
    const error = new InvalidMessage(`The step ran, but its ${(cause as Error).message}`);
    return stringify({ error: record(error), final: true }, "error");
  }
}

function isTransient(error: unknown): boolean {
  return ![Refused, DefinitionError, InvalidMessage].some((final) => error instanceof final);
}

function keyOf({ run, call }: StepAddress): string {
  return `${run}/${call}`;
}
