-- A backup holds writes back with the field `pause` of `meta`, which is "<until, in ms> <backup id>".
-- Whoever writes after that time removes the field first, and so the backup finds out. Needs `clock`.
local function is_paused(meta, pause)
  if pause and tonumber(string.match(pause, '^%d+')) <= server_time() then
    redis.call('HDEL', meta, 'pause')
    return false
  end
  return pause
end
