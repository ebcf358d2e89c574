#!lua flags=no-writes
-- Counts a page of dead letters by agent and reason.
--
-- KEYS     dead
-- ARGV     the most entries, the most bytes, from, to
-- Returns  {the last id counted or '', 1 if more may follow, the bytes read, the stream's length,
--          {{agent, reason, count}…}}
--include page
local page = new_page(ARGV[1], ARGV[2])
local entries, more = unpack(fill(page, 'XRANGE', KEYS[1], ARGV[3], ARGV[4], never))
local rows, by_name = {}, {}
for _, entry in ipairs(entries) do
  local agent, reason = field_of(entry, 'agent'), field_of(entry, 'reason')
  local name = agent .. ' ' .. reason
  if not by_name[name] then
    by_name[name] = { agent, reason, 0 }
    table.insert(rows, by_name[name])
  end
  by_name[name][3] = by_name[name][3] + 1
end
return { #entries > 0 and entries[#entries][1] or '', more, ARGV[2] - page.bytes, redis.call('XLEN', KEYS[1]), rows }
