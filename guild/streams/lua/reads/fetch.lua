#!lua flags=no-writes
-- Reads inbox entries by id, until they pass a size.
--
-- KEYS     inbox
-- ARGV     the most bytes, entry ids…
-- Returns  the fields of each entry read, in order; {} for one that is gone
local found, bytes = {}, 0
for i = 2, #ARGV do
  local entry = redis.call('XRANGE', KEYS[1], ARGV[i], ARGV[i])[1]
  local fields = entry and entry[2] or {}
  table.insert(found, fields)
  bytes = bytes + #(fields[#fields] or '')
  if bytes > tonumber(ARGV[1]) then
    break
  end
end
return found
