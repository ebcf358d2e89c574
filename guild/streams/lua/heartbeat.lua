#!lua flags=allow-oom
-- Records that a worker is alive, and removes the workers whose heartbeats have expired.
--
-- KEYS     meta, heartbeats, workers, signals, timers, the worker's writer
-- ARGV     worker id, lease (ms), the guild's generation, the writer's lifetime (ms),
--          then, only to join or to change what it hosts: its `WorkerInfo` and an id for this start
-- Returns  "lost" if this is not that generation, "expired" if the worker was given up, else
--          {guild time, skew, directory version, roster number, start id, first timer's due time}
--include check_types
--include clock
--include notify
local meta, heartbeats, workers, signals, timers, writer = unpack(KEYS)
local worker, info = ARGV[1], ARGV[5]

if redis.call('HGET', meta, 'generation') ~= ARGV[3] then
  return 'lost'
end
local known = redis.call('ZSCORE', heartbeats, worker)
if not known and not info then
  return 'expired'
end

redis.call('ZADD', heartbeats, digits(server_time() + ARGV[2]), worker)
redis.call('PEXPIRE', writer, ARGV[4])
local dead = redis.call('ZRANGEBYSCORE', heartbeats, '-inf', digits(server_time()))
for _, id in ipairs(dead) do
  redis.call('ZREM', heartbeats, id)
  redis.call('HDEL', workers, id)
end
if info then
  redis.call('HSET', workers, worker, info)
  if not known and redis.call('ZCARD', heartbeats) == 1 then
    redis.call('HSET', meta, 'start', ARGV[6])
  end
end
if info or #dead > 0 or tonumber(known) <= server_time() then -- or it was overdue, and is back
  roster_changed(meta, signals)
end

local found = redis.call('HMGET', meta, 'skew', 'version', 'roster', 'start')
local first = redis.call('ZRANGE', timers, 0, 0, 'WITHSCORES')
return { guild_time(meta), found[1] or '0', found[2], found[3], found[4] or '', first[2] or 'inf' }
