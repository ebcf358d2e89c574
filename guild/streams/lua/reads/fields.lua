#!lua flags=no-writes
-- Reads a page of a hash's field names. The values, which may be large, stay on the server.
--
-- KEYS     the hash
-- ARGV     the cursor, the size of a page, the prefix that a name must have
-- Returns  {the next cursor, {name…}}
local page, names = redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', ARGV[2]), {}
for i = 1, #page[2], 2 do
  if string.sub(page[2][i], 1, #ARGV[3]) == ARGV[3] then
    table.insert(names, page[2][i])
  end
end
return { page[1], names }
