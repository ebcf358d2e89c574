// Uses all of `GuildClient` on a guild with the twin, and returns what it saw. It runs in Node and in a browser.

export async function tour({ GuildClient }, { url, user, service }) {
  const [ann, shop] = [user, service].map((token) => new GuildClient({ url, token }));
  const failure = (promise) => promise.catch((error) => [error.name, error.errorType ?? error.problem.code]);
  const seen = {};

  const once = { idempotencyKey: "once" };
  const receipts = [
    await shop.send("twin/a/b", "Add", { n: 1 }, once),
    await shop.send("twin/a/b", "Add", { n: 1 }, once),
  ];
  seen.repeated = receipts[0].messageId === receipts[1].messageId;
  seen.state = await shop.ask("twin/a/b", "Seen", {}, { timeout: "1m" });
  await shop.publish("news/large", "Note", { value: { snake_case: 2n ** 64n + 1n } });
  seen.failures = [
    await failure(shop.ask("twin", "Spoil", { refuse: true })),
    await failure(shop.ask("twin", "Spoil", { refuse: false })),
    await failure(shop.send("twin", "Add", { n: "many" })),
    await failure(ann.ask("twin", "Seen")),
  ];

  const thread = ann.thread("a/b é");
  const { cursor } = await thread.transcript();
  const reply = thread.ask([{ type: "text", text: "Hello" }]);
  let last;
  for await (const event of thread.events({ after: cursor })) {
    last = event;
    if (event.kind === "question") break;
  }
  seen.questions = [(await thread.questions()).length, (await ann.thread().questions()).length];
  await ann.answer(last.message.id, "Ann");
  seen.late = await failure(ann.answer(last.message.id, "Bob"));
  seen.reply = (await reply).text;
  seen.resumed = [];
  for await (const event of ann.events({ after: last.cursor })) {
    if (event.kind !== "chunk" && event.text !== "aside") seen.resumed.push(event.kind);
    if (event.endsTurn) break;
  }

  await thread.rename("Greeting");
  seen.threads = (await ann.threads()).map(({ id, title }) => [id, title]);
  await thread.clear();
  seen.cleared = (await thread.transcript()).entries;
  await thread.delete();
  seen.deleted = await ann.threads();
  seen.agents = (await ann.agents()).map(({ id }) => id);

  const { conversationId } = await ann.thread().send("Again");
  for await (const event of ann.thread().events({ after: "0" })) {
    if (event.kind === "question") await ann.thread().cancel();
    if (event.endsTurn) return { ...seen, cancelled: [event.kind, event.conversationId === conversationId] };
  }
}
