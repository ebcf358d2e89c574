import { fstatSync } from "node:fs";
import { Socket } from "node:net";
import { DefinitionError } from "../errors.js";
import { stringify } from "../json.js";
import type { Agent } from "./agent.js";
import { Connection } from "./connection.js";
import { HandlerContext } from "./handler-context.js";
import { origins, type Resume, Run, type Start } from "./run.js";
import { scope, watchResources } from "./scope.js";
import { type StepAddress, Steps } from "./steps.js";

/**
 * Run agents for the worker that has started this program. They go by their ids in the guild file.
 *
 * The process exits when the worker hangs up.
 */
export function serve(agents: Record<string, Agent>): void {
  if (!fstatSync(0).isSocket()) {
    throw new DefinitionError(
      "A worker starts this program. Name it in a guild file, as in `command: [node, pricing.mjs]`, " +
        "and use `guild run`.",
    );
  }
  const socket = new Socket({ fd: 0, readable: true, writable: true });
  const connection = new Connection(socket);
  const [runs, steps] = [new Map<number, Run>(), new Steps()];
  const forget = (run: Run) => runs.delete(run.start.run);
  let served: { id: string; agent: Agent; props: Record<string, unknown> };

  connection.listen({
    initialize({ agent: id, properties }: { agent: string; properties: Record<string, unknown> }) {
      const agent = Object.hasOwn(agents, id) ? agents[id] : undefined;
      if (!agent?.declaration) {
        const ids = Object.keys(agents).join(", ");
        throw new DefinitionError(`serve() was given ${ids || "nothing"}. Add \`${id}: agent({…})\`.`);
      }
      served = { id, agent, props: Object.freeze(properties) };
      return stringify(agent.declaration, id);
    },
    handle(start: Start) {
      const run = new Run(served.agent, start, connection, forget);
      runs.set(start.run, run);
      void scope.run(run, () => run.execute(new HandlerContext(run, served.id, served.props)));
    },
    resume: (result: Resume) => runs.get(result.run)?.resume(result),
    end: ({ run }: { run: number }) => runs.get(run)?.stop(),
    step: (address: StepAddress) => steps.run(address, runs.get(address.run)?.open.get(address.call)?.step),
    abort: (address: StepAddress) => steps.abort(address),
    ping() {},
  });
  socket.on("error", () => {}).on("close", () => process.exit());
  watchResources();

  // Node would exit, which would stop every other handler. A call's error may well be awaited in a later turn.
  process.on("rejectionHandled", () => {});
  process.on("unhandledRejection", (error) => {
    if (!origins.has(error as object)) console.error("Nothing has handled this rejection:", error);
  });
}
