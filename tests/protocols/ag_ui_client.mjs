// Runs the official client. Each line of input is one run, and each line of output an event or a run's end.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { HttpAgent } = createRequire(process.argv[2])("@ag-ui/client");
const print = (line) => console.log(JSON.stringify(line));
let agent;

for await (const line of createInterface({ input: process.stdin })) {
  const { url, headers, fresh, say, ...parameters } = JSON.parse(line);
  if (fresh) agent = new HttpAgent({ url, threadId: "t" });
  Object.assign(agent, { url, headers });
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  const error = await agent.runAgent(parameters, { onEvent: ({ event }) => print(event) }).then(() => null, String);
  print({ type: "END", error, messages: agent.messages, interrupts: agent.pendingInterrupts });
}
