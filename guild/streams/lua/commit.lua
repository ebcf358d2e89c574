#!lua flags=allow-oom
-- Commits what a worker's handlers did. Allowed when memory is full, because it drains the backlog.
--
-- KEYS, ARGV  as in parts/batch.lua, with
--   ARGV[4]   JSON: per partition, [lease field, lease, inbox key index, an entry that must be there]
--   ARGV[5]   JSON: the conversations that must not be cancelled
-- Returns     "ok [failed guard…]", "stale", "paused", "wrongtype …", "old", "lost <why>" or "cancelled <conversation>…"
--include batch

return run_batch(function(last)
  if tonumber(ARGV[1]) ~= last + 1 then
    return 'lost an earlier commit'
  end
  for _, partition in ipairs(cjson.decode(ARGV[4])) do
    local field, lease, inbox, entry = partition[1], partition[2], KEYS[partition[3]], partition[4]
    if redis.call('HGET', LEASES, field) ~= lease then
      return 'lost the lease of ' .. field
    end
    if entry ~= '' and #redis.call('XRANGE', inbox, entry, entry) == 0 then
      return 'lost an input of ' .. field
    end
  end
  if redis.call('EXISTS', CANCELLED) == 1 then
    local refusal = { 'cancelled' }
    for _, conversation in ipairs(cjson.decode(ARGV[5])) do
      if redis.call('ZSCORE', CANCELLED, conversation) then
        table.insert(refusal, conversation)
      end
    end
    return #refusal > 1 and table.concat(refusal, ' ') or nil
  end
end)
