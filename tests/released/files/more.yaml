- id: accounts
  class_name: tests.released.format_1.agents.Account
  description:
  topics: [returns, {topic: "payments.*", key: audit}]
- id: assistant
  class_name: guild.LLMAgent
  properties: {model: small, tools: accounts/audit.balance, options: {temperature: 0}, timeout: 1m}
