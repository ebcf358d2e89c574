#!lua flags=no-writes
-- Looks through a page of a stream for the entries whose head holds a text.
--
-- KEYS     the stream
-- ARGV     the most entries, the most bytes, XRANGE or XREVRANGE, from, to, the text
-- Returns  {the entries found, without their bodies; the last id looked at if more may follow, or else ''}
--include page
local entries, more = unpack(fill(new_page(ARGV[1], ARGV[2]), ARGV[3], KEYS[1], ARGV[4], ARGV[5], never))
local found = {}
for _, entry in ipairs(entries) do
  if string.find(field_of(entry, 'head'), ARGV[6], 1, true) then
    table.insert(found, entry)
  end
end
return { found, more == 1 and entries[#entries][1] or '' }
