#!lua flags=no-writes
-- Reads a range of a stream, up to a count and a size.
--
-- KEYS     the stream
-- ARGV     the most entries, the most bytes, 1 for whole entries, XRANGE or XREVRANGE, from, to
-- Returns  {the entries, 1 if more may follow}
--include page
return fill(new_page(ARGV[1], ARGV[2]), ARGV[4], KEYS[1], ARGV[5], ARGV[6], function()
  return ARGV[3] == '1'
end)
