# A pizza shop in two languages. Python asks TypeScript for a price, and that asks Python for the stock.
id: pizza
agents:
  - {id: desk, class_name: shop.Desk}
  - {id: pricing, command: [node, pricing.mjs], properties: {cents: 1200}}
  - {id: stock, class_name: shop.Stock}
  - {id: ledger, class_name: shop.Ledger}
