#!lua flags=allow-oom
-- Takes, renews or ends a backup's pause of the guild's writes.
--
-- KEYS     meta
-- ARGV     the backup's id, "take", "renew" or "end", how long the pause lasts from now (ms)
-- Returns  Redis's time, or nil if the pause is not this backup's
--include check_types
--include clock
--include pause
local meta, id, action = KEYS[1], ARGV[1], ARGV[2]

local pause = redis.call('HGET', meta, 'pause')
local held = pause and string.match(pause, ' (.*)') == id
if not held and (action ~= 'take' or is_paused(meta, pause)) then
  return nil
elseif action == 'end' then
  redis.call('HDEL', meta, 'pause')
else
  redis.call('HSET', meta, 'pause', digits(server_time() + ARGV[3]) .. ' ' .. id)
end
return server_time()
