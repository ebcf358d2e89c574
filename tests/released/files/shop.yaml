# A guild file that uses every key and every form of value that the release reads. It must not change.
id: shop
name: 007
description: Costs $${PRICE}
revision: 3
import_paths: .
x-common: &common {partitions: 2, concurrency: 5}
settings: {lease: 3s, grace: 500ms, retry_delay: 0.5, cancel_ttl: 2d, instance_idle: 10m, max_sends: 50}
agents:
  - id: proxy
    class_name: guild.UserProxyAgent
    properties:
      default_target: ${SHOP_TARGET:-orders}
      turn_timeout: 5m
  - <<: *common
    id: orders
    class_name: tests.released.format_1.agents.Echo
    name: no
    description: !include description.md
    scope: user
    user_facing: true
    topics: returns
  - !include more.yaml
routes:
  - {from: proxy, type: ChatRequest, when: '$contains($lowercase(text), "refund")', to: accounts/refunds}
  - {type: Deposit, topic: payments.made/shop}
