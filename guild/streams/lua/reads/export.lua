#!lua flags=no-writes
-- Reads keys of any type as the records of `backup/records.py`, and stops after about a megabyte or a few
-- thousand values, so that it never holds Redis up.
--
-- KEYS     the keys to read
-- ARGV     where to go on in the first key, or "" to begin it
-- Returns  {records, how many keys are finished, where to go on in the next}
local STEP = 16
local records, room = {}, 1048576

local function record(kind, key, values)
  for _, value in ipairs(values) do
    room = room - #value - 256
  end
  room = room - 256
  table.insert(records, { kind, string.match(key, '}:(.*)'), unpack(values) })
end

-- Each reader records a part of a key, and returns where the next part is, or nil after the last.
local readers = {}

function readers.string(key)
  record('string', key, { redis.call('GET', key) })
end

for kind, command in pairs({ hash = 'HSCAN', set = 'SSCAN', zset = 'ZSCAN' }) do
  readers[kind] = function(key, cursor)
    local page = redis.call(command, key, cursor or '0', 'COUNT', STEP)
    -- A key in a compact encoding comes whole, whatever the count.
    for first = 1, #page[2], 512 do
      record(kind, key, { unpack(page[2], first, math.min(first + 511, #page[2])) })
    end
    return page[1] ~= '0' and page[1] or nil
  end
end

function readers.list(key, cursor)
  local first = tonumber(cursor or 0)
  local items = redis.call('LRANGE', key, first, first + STEP - 1)
  if #items > 0 then
    record('list', key, items)
    return tostring(first + STEP)
  end
end

function readers.stream(key, cursor)
  local entry = redis.call('XRANGE', key, cursor or '-', '+', 'COUNT', 1)[1]
  if entry then
    record('entry', key, { entry[1], unpack(entry[2]) })
    return '(' .. entry[1]
  end
  local info = redis.call('XINFO', 'STREAM', key)
  for i = 1, #info, 2 do
    if info[i] == 'last-generated-id' and info[i + 1] ~= '0-0' then
      record(cursor and 'last-id' or 'emptied', key, { info[i + 1] })
    end
  end
end

local cursor = ARGV[1] ~= '' and ARGV[1] or nil
for index, key in ipairs(KEYS) do
  local kind = redis.call('TYPE', key)['ok']
  if not cursor or kind == 'none' then -- A key that expires between two calls must not be kept in part.
    record('clear', key, {})
  end
  if kind ~= 'none' then
    repeat
      if room <= 0 then
        return { records, index - 1, cursor or '' }
      end
      cursor = readers[kind](key, cursor)
    until not cursor
    local expiry = redis.call('PEXPIRETIME', key)
    if expiry > 0 then
      record('expiry', key, { string.format('%.0f', expiry) })
    end
  end
  cursor = nil
end
return { records, #KEYS, '' }
