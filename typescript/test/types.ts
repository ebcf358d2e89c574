// Compiled, and never run. Each `@ts-expect-error` is a mistake that the types must catch.

import { agent, type Context, GuildClient, serve } from "guild-agents";
import { z } from "zod";

const Want = z.object({ item: z.string(), when: z.iso.datetime().transform((text) => new Date(text)) });

async function count(ctx: Context<{ quotes: number }>): Promise<void> {
  ctx.state.quotes += 1;
}

const pricing = agent({
  state: { quotes: 0 },
  messages: { Want, Paid: z.object({ order: z.int() }), Declined: z.object({ why: z.string() }) },
  rpc: {
    async Want(message, ctx) {
      message.when satisfies Date;
      // @ts-expect-error the message has no such field
      message.price;
      // @ts-expect-error nor has the state
      ctx.state.orders;
      await count(ctx);
      (await ctx.step("rate", async () => 1.5)) satisfies number;
      const stock = await ctx.ask("stock", "Count", {}, { expect: z.object({ count: z.int() }) });
      // @ts-expect-error the answer has its schema's type
      stock.count satisfies string;
      // @ts-expect-error a message is sent as its schema's input
      await ctx.send("pricing", "Want", { item: "pizza", when: new Date() });
      (await ctx.send("pricing", "Paid", { order: 1 }, { replyTo: ctx.id })) satisfies string;
      // @ts-expect-error a duration has a unit
      await ctx.sleep(1000);
      (await ctx.askUser("Name?")) satisfies string;
      // @ts-expect-error the message that is waited for has its schema's type
      (await ctx.waitFor("Paid")).why;
      const taken = await ctx.waitFor(["Paid", "Declined"]);
      return taken.type === "Paid" ? taken.payload.order : taken.payload.why;
    },
    Unchecked: { retries: 2, handle: (message: { n: number }, ctx) => message.n + ctx.state.quotes },
  },
  event: {
    // @ts-expect-error a handler with options is typed too
    Paid: { timeout: "5s", handle: (message) => message.why },
  },
});

serve({ pricing, stateless: agent({ event: { Ping: (_, ctx) => ctx.send("pricing", "Pong", {}) } }) });

const guild = new GuildClient({ url: "/", token: async () => "token" });
(await guild.ask("pricing", "Want", {}, { expect: z.number() })) satisfies number;
// @ts-expect-error the main thread cannot be deleted
await guild.thread().delete();
for await (const event of guild.thread("t1").events()) {
  if (event.kind === "question") await guild.answer(event.message.id, true);
  // @ts-expect-error an alert is not a question
  if (event.kind === "alert") event.message.id;
}
