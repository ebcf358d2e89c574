# Orders that are shipped and charged once, or undone. Try it:  guild run config/orders.yaml
# docs/workflows.md places an order, pays it, and makes others fail.
id: orders
name: Orders
description: Reserves, charges, waits for the bank and ships
import_paths: [../agents]

resources:
  bank: {factory: order_services.Bank, properties: {failure_rate: 0.3}}
  warehouse: {factory: order_services.Warehouse}

limits:
  bank: {rate: 50/1m, concurrency: 10}

agents:
  - id: order
    class_name: orders.Order
    description: Takes one order from its placing to its shipping
    state_ttl: 90d
    properties:
      retry: {attempts: 8, delay: 1s}
      undo_retry: {attempts: 50, delay: 1s, max_delay: 1h}
      call_timeout: 20s
      settle_within: 3d

  - id: sales
    class_name: orders.Sales
    description: Counts what was sold, and reports it on weekday mornings
