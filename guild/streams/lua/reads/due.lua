#!lua flags=no-writes
-- Reads the timers that are due, earliest first, up to a count and a size.
--
-- KEYS     meta, timers, timer data
-- ARGV     the most timers, the most bytes
-- Returns  {guild time, the first timer's due time, {{id, due time, data}…}}
--include clock
local meta, timers, timer_data = unpack(KEYS)

local now, found, bytes = guild_time(meta), {}, 0
local due = redis.call('ZRANGEBYSCORE', timers, '-inf', digits(now), 'WITHSCORES', 'LIMIT', 0, ARGV[1])
for i = 1, #due, 2 do
  local data = redis.call('HGET', timer_data, due[i]) or ''
  table.insert(found, { due[i], due[i + 1], data })
  bytes = bytes + #data
  if bytes > tonumber(ARGV[2]) then
    break
  end
end
return { now, redis.call('ZRANGE', timers, 0, 0, 'WITHSCORES')[2] or 'inf', found }
