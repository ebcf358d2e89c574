# The guild whose data sample.json holds. Deadlines and retention are 99 years, so that it never grows too old.
id: sample
import_paths: []
x-lifetime: &lifetime 36135d
settings:
  partitions: 3
  lease: 2s
  grace: 200ms
  retry_delay: 10ms
  dead_letter_ttl: *lifetime
  idempotency_ttl: *lifetime
  topic_log_ttl: *lifetime
  user_events_ttl: *lifetime
agents:
  - {id: account, class_name: tests.released.format_1.agents.Account, topics: [interest]}
  - {id: echo, class_name: tests.released.format_1.agents.Echo}
  - {id: refund, class_name: tests.released.format_1.agents.Refund}
  - {id: trader, class_name: tests.released.format_1.agents.Trader}
  - {id: waiter, class_name: tests.released.format_1.waits.Waiter}
  - {id: peer, class_name: tests.released.format_1.waits.Peer}
  - id: proxy
    class_name: guild.UserProxyAgent
    properties: {default_target: echo, history_ttl: *lifetime, turn_timeout: *lifetime}
  - id: assistant
    class_name: tests.released.format_1.waits.Assistant
    properties:
      model: scripted
      base_url: ${SAMPLE_MODEL_URL}
      tools: [peer/model_tool.answer]
      tool_timeout: *lifetime
