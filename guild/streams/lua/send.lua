#!lua
-- Accepts new work from outside. Redis refuses it up front when memory is full.
--
-- KEYS, ARGV  as in parts/batch.lua, with
--   ARGV[4]   JSON: per agent, [id, messages in this batch, the key indexes of its partitions]
--   ARGV[5]   the most unfinished messages that an agent may have
-- Returns     "ok [failed guard…]", "stale", "paused", "wrongtype …", "old" or "full <agent> <room left>"
--include batch

return run_batch(function()
  for _, load in ipairs(cjson.decode(ARGV[4])) do
    -- A worker of format 1 fires a delayed send without counting it off, so the count may be too high.
    local delayed = tonumber(redis.call('HGET', META, 'delayed:' .. load[1]) or 0)
    local room = ARGV[5] - (delayed > 0 and math.min(delayed, redis.call('ZCARD', TIMERS)) or 0)
    for _, index in ipairs(load[3]) do
      room = room - redis.call('XLEN', KEYS[index])
    end
    if load[2] > room then
      return 'full ' .. load[1] .. ' ' .. digits(room)
    end
  end
end)
