#!lua flags=no-writes
-- Reads fields of a hash, until their values pass a size.
--
-- KEYS     the hash
-- ARGV     the most bytes, fields…
-- Returns  the value of each field read, in order; '' for one that is gone
local values, bytes = {}, tonumber(ARGV[1])
for i = 2, #ARGV do
  values[i - 1] = redis.call('HGET', KEYS[1], ARGV[i]) or ''
  bytes = bytes - #values[i - 1]
  if bytes <= 0 then
    break
  end
end
return values
