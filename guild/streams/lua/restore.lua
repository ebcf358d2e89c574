#!lua
-- Runs one numbered step of a restore, at most once. Step 0 closes the guild to workers and clients, and
-- takes it over from any unfinished restore, whose later steps are then refused.
--
-- KEYS     meta, then the keys that the commands name by their index
-- ARGV     the restore's id, the step's number, the format that closes a guild, then the commands, each as:
--          count of what follows, name, key index, arguments
-- Returns  1, or 0 if the guild is not this restore's to write
local meta, id, step = KEYS[1], ARGV[1], tonumber(ARGV[2])

local format, generation, done = unpack(redis.call('HMGET', meta, 'format', 'generation', 'restored'))
if generation ~= id then
  if step > 0 or (redis.call('EXISTS', meta) == 1 and format ~= ARGV[3]) then
    return 0
  end
  redis.call('DEL', meta)
  redis.call('HSET', meta, 'format', ARGV[3], 'generation', id, 'version', 'restoring')
elseif step <= tonumber(done) then
  return 1
elseif step > done + 1 then
  return 0
end
local first = 4
while first <= #ARGV do
  local last = first + ARGV[first]
  redis.call(ARGV[first + 1], KEYS[tonumber(ARGV[first + 2])], unpack(ARGV, first + 3, last))
  first = last + 1
end
redis.call('HSET', meta, 'restored', ARGV[2])
return 1
