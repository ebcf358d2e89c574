# The support desk, with a language model in the place of triage, which hands broken things to a second one.
# The defaults suit a local Ollama. To approve a replacement, chat as `--user manager` in another terminal.
#   LLM_BASE_URL=http://localhost:8080/v1 LLM_MODEL=my-model guild chat config/assistant.yaml --user alice
# If the server needs a key, put it in OPENAI_API_KEY.
id: assistant
name: Assistant
description: A language model that looks up orders, explains bills and starts refunds
import_paths: [../agents]

limits:
  model: {concurrency: 4}

agents:
  - id: user_proxy
    class_name: guild.UserProxyAgent
    properties: {default_target: assistant, turn_timeout: 5m}

  - id: assistant
    class_name: guild.LLMAgent
    scope: thread
    description: Answers questions about orders, bills and refunds
    properties:
      base_url: "${LLM_BASE_URL:-http://localhost:11434/v1}"
      model: "${LLM_MODEL:-qwen2.5:7b}"
      system_prompt: >-
        You work at a shop's support desk. Use the tools for every fact about the customer's orders
        and bill, and never guess. Start a refund only when the customer asks for one. Be brief.
      tools:
        - orders.list_orders
        - orders.find_order
        - billing.get_bill
        - billing.request_refund
      handoffs: [repairs]
      limit: model

  - id: repairs
    class_name: repairs.Repairs  # It has two function tools, of which one needs the manager's approval.
    scope: thread  # A thread that waits for the manager does not hold up the customer's others.
    description: Checks warranties, and replaces things that are broken
    properties:
      base_url: "${LLM_BASE_URL:-http://localhost:11434/v1}"
      model: "${LLM_MODEL:-qwen2.5:7b}"
      system_prompt: >-
        You deal with a shop's broken goods. Check the warranty before you send a replacement, and hand
        anything else back to the assistant. Use few words.
      tools: [orders.list_orders]
      handoffs: [assistant]
      limit: model

  - id: orders
    class_name: support.Orders
    description: Knows the customer's orders and where they are

  - id: billing
    class_name: support.Billing
    description: Explains the customer's bill and starts refunds

  - id: refund
    class_name: support.Refund
    description: Pays one order back, with the manager's approval if it is large
