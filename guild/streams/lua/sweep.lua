#!lua flags=allow-oom
-- Removes what has outlived its retention, and counts the dead letters among it.
--
-- KEYS     dead, counts, cancelled, meta
-- ARGV     how long a dead letter is kept (ms)
-- Returns  {dead letters removed, cancels still remembered}
--include check_types
--include clock
--include pause
local dead, counts, cancelled, meta = unpack(KEYS)
if is_paused(meta, redis.call('HGET', meta, 'pause')) then
  return { 0, redis.call('ZCARD', cancelled) }
end
local now = digits(server_time())

local expired = redis.call('XTRIM', dead, 'MINID', digits(math.max(server_time() - ARGV[1], 0)))
if expired > 0 then
  redis.pcall('HINCRBY', counts, ':dead_expired', expired)
end
redis.call('ZREMRANGEBYSCORE', cancelled, '-inf', now)
return { expired, redis.call('ZCARD', cancelled) }
