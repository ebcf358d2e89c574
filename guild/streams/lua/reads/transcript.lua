#!lua flags=no-writes
-- Reads a transcript together with the ends of its user's logs, so that the events after them continue it.
--
-- KEYS     the transcript, then the logs
-- Returns  {the transcript's fields and values, the last entry id of each log}
local ends = {}
for i = 2, #KEYS do
  local last = redis.call('XREVRANGE', KEYS[i], '+', '-', 'COUNT', 1)[1]
  ends[i - 1] = last and last[1] or '0'
end
return { redis.call('HGETALL', KEYS[1]), ends }
