#!lua flags=no-writes
-- Reads a stream's entries by id, up to a size.
--
-- KEYS     the stream
-- ARGV     the most bytes, 1 for whole entries, entry ids…
-- Returns  {the entries that exist, how many of the ids were looked up}
--include page
local page, done = new_page(#ARGV - 2, ARGV[1]), 0
while done < #ARGV - 2 and not is_full(page) do
  done = done + 1
  local entry = redis.call('XRANGE', KEYS[1], ARGV[done + 2], ARGV[done + 2])[1]
  if entry then
    add(page, entry, ARGV[2] == '1')
  end
end
return { page.entries, done }
