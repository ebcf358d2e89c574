// The twin of `Relay` in tests/bench/contender.py. Like that one, it checks each message.

import { agent, serve } from "guild-agents";
import { z } from "zod";

const Order = z.object({
  number: z.int(),
  customer: z.string(),
  sku: z.string(),
  quantity: z.int(),
  price: z.number(),
  note: z.string(),
});

serve({
  main: agent({
    state: { count: 0, total: 0 },
    messages: { Order },
    event: {
      async Order(order, ctx) {
        ctx.state.count += 1;
        ctx.state.total += order.number;
        await ctx.publish("out", "Order", order);
      },
    },
  }),
});
