export type { Agent, AgentDefinition, Handler, HandlerOptions, Handlers, Schedule } from "./agents/agent.js";
export { agent, named } from "./agents/agent.js";
export type {
  AskOptions,
  ChatRequest,
  Context,
  Deferred,
  Gathered,
  RequestOptions,
  SendOptions,
  Step,
  StepOptions,
  WaitForOptions,
  WaitOptions,
} from "./agents/context.js";
export { serve } from "./agents/serve.js";
export * from "./client/index.js";
