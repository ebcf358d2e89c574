// An agent that misbehaves on request, for tests/children/test_faults.py.

import { spawn } from "node:child_process";
import { appendFileSync, existsSync, writeSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { agent, serve } from "guild-agents";

const folder = process.argv[2];
const mark = (line) => appendFileSync(`${folder}/marks`, `${line}\n`);

if (existsSync(`${folder}/broken`)) throw new Error("the database is away");

function hang() {
  mark("hanging");
  for (;;);
}

/** Says that it has begun, and ends when the test lets it. */
async function held(name) {
  mark(name);
  while (!existsSync(`${folder}/go`)) await setTimeout(10);
}

const KILLERS = {
  exit: () => process.exit(3),
  hang,
  garble: () => writeSync(0, "not JSON\n") && setTimeout(60_000),
  step: (ctx) => ctx.step("fatal", () => process.kill(process.pid, "SIGKILL")),
  async later(ctx) {
    await ctx.compensate("fragile/undone", "Count", {});
    await ctx.sleep("1ms");
    process.exit(3);
  },
};

const VALUES = { date: new Date(0), bytes: Buffer.from("a"), nan: Number.NaN, hole: [undefined] };

serve({
  fragile: agent({
    state: { count: 0 },
    query: {
      Peek: (_, ctx) => held("peek").then(() => ctx.state.count),
      Meddle: (_, ctx) => ctx.state.count++,
    },
    event: {
      Kill: ({ how }, ctx) => KILLERS[how](ctx),
      Count: (_, ctx) => ctx.state.count++,
    },
    rpc: {
      Pid: () => process.pid,
      Echo: (message) => [message, Object.values(message).map((value) => typeof value)],
      Quick: { timeout: "500ms", handle: (_, ctx) => ctx.attempt },
      async Work(_, ctx) {
        ctx.state.count += 1;
        await ctx.stream("piece");
        await ctx.step("first", () => mark(`first ${ctx.key}`));
        await ctx.step("held", () => held("held"));
        return [ctx.state.count, ctx.attempt];
      },
      async Wait(_, ctx) {
        await ctx.step("first", () => mark("waiting"));
        await ctx.waitFor("Go");
        return process.pid;
      },
      async Stages({ stages }, ctx) {
        for (let stage = 0; stage < stages; stage++) {
          await ctx.step(`stage ${stage}`, () => {
            if (existsSync(`${folder}/${stage}`)) return;
            appendFileSync(`${folder}/${stage}`, "");
            process.exit(3);
          });
        }
        return "through";
      },
      Print() {
        console.log('{"jsonrpc":"2.0","id":1,"result":null}');
        console.error("to stderr");
        writeSync(1, Buffer.from([0xff, 0x0a]));
        process.stdout.write(`${"x".repeat(200_000)}\nunfinished`);
        void Promise.reject(new Error("stray"));
        return process.pid;
      },
      Spawn: () => [process.pid, spawn("sleep", ["600"]).pid],
      Keep({ name }, ctx) {
        ctx.state.value = VALUES[name];
      },
      async Results(_, ctx) {
        const [nothing, empty] = [await ctx.step("a", () => {}), await ctx.step("b", () => null)];
        const refused = await ctx.step("c", () => new Date()).catch((error) => error.message);
        return [nothing === undefined, empty === null, String(await ctx.step("d", () => 2n ** 70n)), refused];
      },
      async Bury({ deep, to }, ctx) {
        if (to === "state") ctx.state.value = [deep];
        else await ctx.send("fragile", "Count", { value: [deep] });
      },
      Misuse: ({ to }, ctx) => ctx.send(to, "Count", {}),
    },
  }),
});
