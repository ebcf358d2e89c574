// The twin of `Twin` in tests/children/twins.py. The same tests run against both.

import { appendFileSync, readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { AskTimeout, agent, named, Refused, serve } from "guild-agents";
import { z } from "zod";

class Declined extends Error {
  code = 402;
}

/** Leaves a line in the test's file, and says how many such lines it has. */
function mark(ctx, line) {
  appendFileSync(ctx.props.marks, `${line}\n`);
  return readFileSync(ctx.props.marks, "utf8")
    .split("\n")
    .filter((each) => each === line).length;
}

const note = (ctx, value) => ctx.send("notes", "Note", { value });
const gate = (ctx, key, options) => ctx.ask(`gate/${key}`, "Pass", {}, { timeout: "1h", ...options });
const go = (ctx) => ctx.waitFor("Go", { timeout: "1h" });

function markingAStop(ctx, waiting) {
  return waiting.finally(() => ctx.signal.aborted && mark(ctx, "unwound"));
}

async function slowly(ctx, { signal }) {
  mark(ctx, "began");
  await setTimeout(60_000, null, { signal }).finally(() => mark(ctx, "stopped"));
}

const twin = agent({
  state: { seen: [], open: null },
  messages: { Add: z.object({ n: z.int() }), Paid: z.object({ order: z.int() }) },
  signals: ["Go", "Paid"],
  errors: [Declined],
  query: {
    Peek: (_, ctx) => ctx.state.seen,
  },
  event: {
    async Add({ n }, ctx) {
      ctx.state.seen.push(n);
      await note(ctx, n);
    },
    async Flaky(_, ctx) {
      await ctx.step("steady", () => mark(ctx, "steady"));
      await ctx.step("flaky", () => {
        if (mark(ctx, "flaky") < 3) throw new Declined("not yet");
      });
      await note(ctx, ctx.attempt);
    },
    async Steps(_, ctx) {
      ctx.state.seen.push("before");
      const facts = [ctx.uuid(), ctx.idempotencyKey("charge"), ctx.now().getTime()];
      const first = await ctx.step("charge", () => [mark(ctx, "charge"), facts]);
      const caught = await ctx
        .step("decline", () => {
          mark(ctx, "decline");
          throw new Declined("no funds");
        })
        .catch((error) => [error instanceof Declined, error.message, error.code]);
      await note(ctx, "waiting");
      await go(ctx);
      await note(ctx, [first[0], JSON.stringify(first[1]) === JSON.stringify(facts), caught]);
    },
    async Race({ keys }, ctx) {
      const order = [];
      const branches = keys.map(async (key) => {
        await gate(ctx, key);
        order.push(key);
        await ctx.step(`after ${key}`, () => mark(ctx, key));
        order.push(key.toUpperCase());
        return key;
      });
      const winner = await Promise.race(branches);
      const all = await Promise.all(branches);
      await note(ctx, { winner, all, order });
      await go(ctx);
      await note(ctx, { winner, all, order });
    },
    async Dawdle(_, ctx) {
      console.log("Printing is not waiting.");
      const passing = gate(ctx, "a");
      await setTimeout(50);
      await ctx.step("late", () => mark(ctx, "late"));
      await markingAStop(ctx, passing);
      await note(ctx, "waiting");
      await go(ctx);
      await note(ctx, "done");
    },
    async Withdraw(_, ctx) {
      const race = new AbortController();
      const { signal } = race;
      await Promise.race([ctx.askUser("Well?", { userId: "ann", signal }), gate(ctx, "a", { signal })]);
      race.abort();
      await note(ctx, "withdrawn");
      await go(ctx);
      await note(ctx, "done");
    },
    async Collect(_, ctx) {
      const paid = await ctx.waitFor("Paid", { match: { order: 2 }, timeout: "1h" });
      const either = await ctx.waitFor(["Paid", "Go"], { timeout: "1h" });
      await ctx.sleep("1d");
      await ctx.sleepUntil(new Date(ctx.now().getTime() + 86_400_000));
      const late = await go(ctx).catch((error) => error instanceof AskTimeout);
      await note(ctx, [paid.order, either.type, late]);
    },
    async Approve(_, ctx) {
      const expect = z.int().refine((n) => n % 2 === 0, "it must be even");
      const number = await ctx.askUser("How many?", { userId: "ann", expect });
      const { value, userId } = await ctx.askAnyone("Who?", ["bob", "eve"]);
      await note(ctx, [number, value, userId]);
    },
    async Changed(_, ctx) {
      if (ctx.props.version === "patched" && (await ctx.patched("audit"))) await ctx.step("audit", () => 0);
      await ctx.step(ctx.props.version === "broken" ? "other" : "first", () => mark(ctx, "first"));
      await note(ctx, "waiting");
      await go(ctx);
      await note(ctx, "done");
    },
    async Resumable(_, ctx) {
      ctx.state.seen.push("start");
      await ctx.step("steady", () => mark(ctx, "steady"));
      await ctx.step("once", () => {
        if (mark(ctx, "once") < 2) throw new Refused("not now");
      });
      ctx.state.seen.push("end");
    },
    async Request(_, ctx) {
      ctx.state.open = await ctx.send(`${ctx.id}-other`, "Quote", {}, { replyTo: ctx.id });
    },
    Price: (price, ctx) => note(ctx, [price.amount, ctx.inReplyTo === ctx.state.open]),
    Release: (_, ctx) => ctx.reply(ctx.state.open, "released"),
    async Spread(_, ctx) {
      await ctx.send("notes", "Note", { value: "later" }, { delay: "1h" });
      await ctx.publish("news", "Note", { value: "published" });
      await ctx.emit("Note", { value: "emitted" });
      ctx.deleteSelf();
    },
  },
  rpc: {
    Seen: (_, ctx) => ctx.state.seen,
    Quote: {
      description: "What it costs.",
      answer: z.object({ amount: z.int() }),
      handle: () => named("Price", { amount: 12 }),
    },
    Facts: (_, ctx) => [ctx.id, ctx.sender, ctx.userId, ctx.attempt, ctx.messageId === ctx.conversationId],
    async Spoil({ refuse }, ctx) {
      ctx.state.seen.push("spoilt");
      await note(ctx, "spoilt");
      throw refuse ? new Refused("no thanks") : new Declined("no funds");
    },
    Try: ({ to, type, payload }, ctx) =>
      ctx.ask(to, type, payload, { timeout: "1m" }).catch((error) => [error.name, error.errorType ?? ""]),
    Escalate: (_, ctx) => ctx.ask(`${ctx.id}-other`, "Spoil", { refuse: true }),
    Pass: (_, ctx) => ctx.forward(`${ctx.id}-other`, "Quote", {}),
    async Hold(_, ctx) {
      ctx.state.open = await ctx.defer();
    },
    async Survey({ to }, ctx) {
      const { replies, errors, missing } = await ctx.gather(to, "Pass", {}, { timeout: "1m" });
      return [Object.fromEntries(replies), [...errors.keys()], missing];
    },
    async Agree(_, ctx) {
      await ctx.agree();
      return gate(ctx, "a");
    },
    async Watch(_, ctx) {
      const heard = [];
      const onAgree = () => heard.push("agreed");
      heard.push(await ctx.ask(`${ctx.id}-other`, "Agree", {}, { onAgree }));
      return heard;
    },
    async Ordered(_, ctx) {
      await note(ctx, 1);
      const asked = ctx.ask("notes", "Note", { value: 2 });
      await note(ctx, 3);
      await asked;
    },
    Retried: (_, ctx) =>
      ctx.step(
        "retried",
        () => {
          if (mark(ctx, "retried") < 3) throw new Declined("not yet");
          return "through";
        },
        { retry: { attempts: 3, delay: "1ms" }, limit: "bank" },
      ),
    Slow: (_, ctx) =>
      ctx.step("slow", (step) => slowly(ctx, step), { timeout: "200ms" }).catch((error) => error.name),
    Stuck: { timeout: "200ms", handle: (_, ctx) => slowly(ctx, ctx) },
    Only: { busy: "reject", handle: (_, ctx) => gate(ctx, "a") },
    async Work(_, ctx) {
      mark(ctx, ctx.conversationId);
      await ctx.step("work", (step) => slowly(ctx, step));
    },
    Nested: (_, ctx) => ctx.step("nested", () => note(ctx, "from a step")),
    async Book({ fail }, ctx) {
      await ctx.compensate("notes", "Note", { value: "undo flight" });
      await ctx.compensate("notes", "Note", { value: "undo hotel" });
      if (fail) throw new Refused("no car");
      mark(ctx, ctx.conversationId);
      const hotel = ctx.step("hotel", async ({ signal }) => {
        mark(ctx, "began");
        while (!readFileSync(ctx.props.marks, "utf8").includes("finish"))
          await setTimeout(5, null, { signal });
        mark(ctx, "booked");
      });
      await markingAStop(ctx, hotel);
    },
    async ChatRequest({ text }, ctx) {
      await ctx.stream("one ");
      await ctx.step("model", () => ctx.stream("two "));
      await ctx.tellUser("aside");
      return `${text}, ${await ctx.askUser("Name?")}`;
    },
  },
  schedules: {
    tick: { every: "30d", handle: (ctx) => note(ctx, "tick") },
  },
});

serve({ twin });
