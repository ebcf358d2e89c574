#!lua flags=no-writes
-- Reads streams from their cursors on, as XREAD does, but only until the entries pass a size.
--
-- KEYS     the streams
-- ARGV     the most entries per stream, the most bytes in all, then a cursor per stream
-- Returns  {{{stream, its entries}…}, 1 if it stopped at a limit or else 0}
local most, room = tonumber(ARGV[1]), tonumber(ARGV[2])
local found, more, largest = {}, 0, 0

for i, stream in ipairs(KEYS) do
  local entries, cursor, count = {}, ARGV[i + 2], 0
  repeat
    -- A range can be limited only by count, so that follows the size of the entries so far.
    local wanted = largest == 0 and 1 or math.min(64, most - count, math.ceil(room / largest))
    local range = redis.call('XRANGE', stream, '(' .. cursor, '+', 'COUNT', string.format('%d', wanted))
    for _, entry in ipairs(range) do
      local size = #entry[2][#entry[2]] + 1
      count, room, largest, cursor = count + 1, room - size, math.max(largest, size), entry[1]
      entries[count] = entry
      if room <= 0 then
        break
      end
    end
  until #range < wanted or count == most or room <= 0
  if count > 0 then
    table.insert(found, { stream, entries })
  end
  if room <= 0 then
    return { found, 1 }
  end
  more = count == most and 1 or more
end
return { found, more }
