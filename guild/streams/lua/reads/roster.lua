#!lua flags=no-writes
-- Reads the live workers and the leases at one moment.
--
-- KEYS     heartbeats, workers, leases
-- Returns  {{WorkerInfo…}, {lease field, lease, …}}
--include clock
local heartbeats, workers, leases = unpack(KEYS)

local live = {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', heartbeats, '(' .. digits(server_time()), '+inf')) do
  table.insert(live, redis.call('HGET', workers, id))
end
return { live, redis.call('HGETALL', leases) }
