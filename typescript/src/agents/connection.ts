/** JSON-RPC with the worker, one message to a line, over the socket that is this process's standard input. */

import type { Socket } from "node:net";
import { GuildError } from "../errors.js";
import { parse, stringify } from "../json.js";
import type { Unchecked } from "../schema.js";
import { scope } from "./scope.js";
import { describe } from "./wire-errors.js";

/** By name. One that answers a request returns its result as JSON text. */
export type Methods = Record<string, (params: Unchecked) => unknown>;

export interface Reporter {
  /** The parameters of a `report`, as JSON text. */
  takeReport(): string;
}

interface Incoming {
  id?: number;
  method?: string;
  params?: unknown;
  error?: { message: string };
}

export class Connection {
  readonly #socket: Socket;
  readonly #requests = new Map<number, (error?: { message: string }) => void>();
  readonly #due = new Set<Reporter>();
  #unwritten = "";
  #scheduled = false;
  #lastId = 0;

  constructor(socket: Socket) {
    this.#socket = socket;
  }

  listen(methods: Methods): void {
    let unread = "";
    this.#socket.setEncoding("utf8").on("data", (data: string) => {
      const lines = data.split("\n");
      lines[0] = unread + lines[0];
      unread = lines.pop() ?? "";
      for (const line of lines) this.#receive(parse(line) as Incoming, methods);
    });
  }

  /** It reports once every promise that can settle has settled, and so none of its code can run. */
  reportWhenIdle(run: Reporter): void {
    this.#due.add(run);
    this.#schedule();
  }

  request(method: string, params: object): Promise<void> {
    const id = ++this.#lastId;
    this.#write(`"id":${id},"method":"${method}","params":${stringify(params, method)}`);
    return new Promise((resolve, reject) => {
      this.#requests.set(id, (error) => (error ? reject(new GuildError(error.message)) : resolve()));
    });
  }

  #receive({ id, method, params, error }: Incoming, methods: Methods): void {
    if (id === undefined) {
      methods[method ?? ""]?.(params);
    } else if (method === undefined) {
      this.#requests.get(id)?.(error);
      this.#requests.delete(id);
    } else {
      void this.#answer(id, methods[method], params);
    }
  }

  async #answer(id: number, method: Methods[string] | undefined, params: unknown): Promise<void> {
    try {
      if (!method) throw new GuildError("There is no such method.");
      this.#write(`"id":${id},"result":${(await method(params)) ?? "null"}`);
    } catch (error) {
      const message = describe(error).message;
      this.#write(`"id":${id},"error":${JSON.stringify({ code: method ? 1 : -32601, message })}`);
    }
  }

  #write(members: string): void {
    this.#unwritten += `{"jsonrpc":"2.0",${members}}\n`;
    this.#schedule();
  }

  #schedule(): void {
    if (this.#scheduled) return;
    this.#scheduled = true;
    scope.run(undefined, setImmediate, () => this.#flush());
  }

  /** All that was said in one turn of the event loop leaves in one write. */
  #flush(): void {
    for (const run of this.#due) this.#write(`"method":"report","params":${run.takeReport()}`);
    this.#due.clear();
    this.#socket.write(this.#unwritten);
    this.#unwritten = "";
    this.#scheduled = false;
  }
}
