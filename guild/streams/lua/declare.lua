#!lua flags=allow-oom
-- Changes the directory, if nobody else has since it was read.
--
-- KEYS     meta, directory, signals, then the keys that must hold nothing
-- ARGV     the version read, the new version, format, the guild's description, a new generation,
--          then pairs of agent id and `AgentInfo` ("" removes it)
-- Returns  "ok", "stale", or a key that should have held nothing
--include check_types
--include notify
local meta, directory, signals = KEYS[1], KEYS[2], KEYS[3]

local version = redis.call('HGET', meta, 'version') or ''
if version == ARGV[2] then
  return 'ok' -- a repeat
elseif version ~= ARGV[1] then
  return 'stale'
end
for i = 4, #KEYS - 1 do
  local kind = redis.call('TYPE', KEYS[i])['ok']
  if kind ~= 'none' and (kind ~= 'stream' or redis.call('XLEN', KEYS[i]) > 0) then
    return KEYS[i]
  end
end

-- Versions and generations are random, so that none repeats after Redis has lost writes.
redis.call('HSETNX', meta, 'generation', ARGV[5])
redis.call('HSETNX', meta, 'format', ARGV[3])
redis.call('HSET', meta, 'version', ARGV[2], 'about', ARGV[4])
for i = 6, #ARGV, 2 do
  if ARGV[i + 1] == '' then
    redis.call('HDEL', directory, ARGV[i])
  else
    redis.call('HSET', directory, ARGV[i], ARGV[i + 1])
  end
end
notify(meta, signals, 'directory')
return 'ok'
