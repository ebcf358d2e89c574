#!lua flags=no-writes
-- Reads several logs at one moment, each after its cursor, up to a count and a size. A page starts with
-- the id of the entry at the cursor if that is still there, which shows that nothing after it was trimmed.
--
-- KEYS     the logs
-- ARGV     the most entries and the most bytes per log, the only source whose events are wanted whole
--          or '' for all, then a cursor per log
-- Returns  {the entries, 1 if more may follow} for each log
--include page
local function wants_whole(fields)
  return ARGV[3] == '' or fields[2] == ARGV[3]
end

local pages = {}
for i, log in ipairs(KEYS) do
  local page, cursor = new_page(ARGV[1], ARGV[2]), ARGV[i + 3]
  local at_cursor = redis.call('XRANGE', log, cursor, cursor, 'COUNT', 1)[1]
  if at_cursor then
    page.entries[1] = { at_cursor[1], {} }
  end
  pages[i] = fill(page, 'XRANGE', log, '(' .. cursor, '+', wants_whole)
end
return pages
