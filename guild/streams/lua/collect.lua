#!lua flags=allow-oom
-- Removes from outboxes what their targets have applied, and reads what follows.
--
-- KEYS     the outboxes' sizes, then the outboxes
-- ARGV     the most bytes to read from one outbox, then for each its target and that target's mark
-- Returns  {Redis's time, per outbox {its entries after the mark, 1 if more may follow or else 0}…}
--include check_types
--include clock
local sizes, reply = KEYS[1], { server_time() }
local STEP = 8

local function trim(outbox, target, mark)
  local bytes = 0
  for _, entry in ipairs(redis.call('XRANGE', outbox, '-', mark)) do
    bytes = bytes + #entry[2][2]
    redis.call('XDEL', outbox, entry[1])
  end
  if redis.call('XLEN', outbox) == 0 then
    redis.call('HDEL', sizes, target)
  elseif bytes > 0 then
    redis.call('HINCRBY', sizes, target, digits(-bytes))
  end
end

local function read(outbox)
  local entries, room, from = {}, tonumber(ARGV[1]), '-'
  while room > 0 do
    local page = redis.call('XRANGE', outbox, from, '+', 'COUNT', STEP)
    for _, entry in ipairs(page) do
      table.insert(entries, entry)
      room, from = room - #entry[2][2], '(' .. entry[1]
    end
    if #page < STEP then
      return { entries, 0 }
    end
  end
  return { entries, 1 }
end

for i = 2, #KEYS - 1 do
  trim(KEYS[i], ARGV[2 * i - 2], ARGV[2 * i - 1])
  reply[i] = read(KEYS[i])
end
redis.call('HINCRBY', sizes, 'collected', 1) -- This gives a WAIT that follows something to wait for.
return reply
