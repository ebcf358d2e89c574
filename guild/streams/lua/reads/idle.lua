#!lua flags=no-writes
-- Counts the work that is queued or running, at one moment.
--
-- A waiting handler whose conversation was cancelled is about to be stopped, which is work. No index leads
-- from a conversation to its handlers, so each call looks through one page of them. A cancelled conversation
-- cannot start to wait, so a page that was clear stays clear until the next cancel.
--
-- KEYS     meta, timers, waiting, cancelled, every inbox
-- ARGV     the directory version that lists those inboxes, then the cancels and the cursor of an earlier
--          reply. The search starts again if the cancels have changed, unless '' is given for them.
-- Returns  "stale", or {messages and due timers that are not merely waiting, {each inbox's length…},
--          a summary of the cancels, the cursor in `waiting` or "done"}
--include clock
local meta, timers, waiting, cancelled = KEYS[1], KEYS[2], KEYS[3], KEYS[4]

if (redis.call('HGET', meta, 'version') or '') ~= ARGV[1] then
  return 'stale'
end
local work, lengths = -redis.call('HLEN', waiting), {}
for i = 5, #KEYS do
  lengths[i - 4] = redis.call('XLEN', KEYS[i])
  work = work + lengths[i - 4]
end
work = math.max(work, 0) + redis.call('ZCOUNT', timers, '-inf', digits(guild_time(meta)))

local count, last = redis.call('ZCARD', cancelled), redis.call('ZRANGE', cancelled, -1, -1, 'WITHSCORES')
local cancels = digits(count) .. ' ' .. table.concat(last, ' ')
local cursor = (ARGV[2] == '' or ARGV[2] == cancels) and ARGV[3] or '0'
if count == 0 then
  cursor = 'done'
elseif work == 0 and cursor ~= 'done' then
  local page = redis.call('HSCAN', waiting, cursor, 'COUNT', 500)
  for i = 2, #page[2], 2 do
    if redis.call('ZSCORE', cancelled, cjson.decode(page[2][i])['conversation']) then
      return { 1, lengths, cancels, cursor }
    end
  end
  cursor = tonumber(page[1]) == 0 and 'done' or page[1]
end
return { work, lengths, cancels, cursor }
