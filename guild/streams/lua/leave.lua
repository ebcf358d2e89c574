#!lua flags=allow-oom
-- Takes a worker off the roster. Any lease that still names it is free for the taking.
--
-- KEYS  meta, heartbeats, workers, signals
-- ARGV  worker id
--include check_types
--include notify
local meta, heartbeats, workers, signals = unpack(KEYS)

if redis.call('ZREM', heartbeats, ARGV[1]) == 1 then
  redis.call('HDEL', workers, ARGV[1])
  roster_changed(meta, signals)
end
