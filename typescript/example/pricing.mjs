import { setTimeout } from "node:timers/promises";
import { agent, serve } from "guild-agents";
import { z } from "zod";

/** It stands for a call to a tax service, whose answer may differ each time. */
function fetchTax({ signal }) {
  return setTimeout(10, Math.floor(Math.random() * 100), { signal });
}

serve({
  pricing: agent({
    state: { quotes: 0, cents: 0 },
    messages: { Want: z.object({ item: z.string(), count: z.int().positive() }) },
    rpc: {
      async Want({ item, count }, ctx) {
        ctx.state.quotes += 1;
        const [tax, stock] = await Promise.all([
          ctx.step("tax", fetchTax),
          ctx.ask(`stock/${item}`, "Take", { count }, { timeout: "10m" }),
        ]);
        const cents = count * ctx.props.cents + tax;
        ctx.state.cents += cents;
        await ctx.send("ledger", "Quoted", { cents });
        return { cents, sold: stock.sold };
      },
    },
  }),
});
