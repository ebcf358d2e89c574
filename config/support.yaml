# A support desk that needs no API key. Try it:  guild chat config/support.yaml --user alice
id: support
name: Support desk
description: Looks up orders, explains bills and pays refunds
import_paths: [../agents]

agents:
  - id: user_proxy
    class_name: guild.UserProxyAgent
    properties: {default_target: triage}

  - id: triage
    class_name: support.Triage
    description: Passes each message to the desk that can answer it

  - id: orders
    class_name: support.Orders
    description: Knows the customer's orders and where they are
    user_facing: true

  - id: billing
    class_name: support.Billing
    description: Explains the customer's bill and starts refunds
    user_facing: true

  - id: refund
    class_name: support.Refund
    description: Pays one order back, with the manager's approval if it is large
    scope: shared  # so its records stay when a customer is forgotten
    properties:
      approver: manager
      approval_above: 100
      approval_timeout: 3d
