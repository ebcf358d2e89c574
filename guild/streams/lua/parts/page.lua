-- A page of stream entries that ends once it holds `most` of them, or has read `most_bytes`. Redis can
-- limit a range only by count and one entry may hold megabytes, so they are read one at a time.
local function new_page(most, most_bytes)
  return { entries = {}, room = tonumber(most), bytes = tonumber(most_bytes) }
end

local function is_full(page)
  return page.room <= 0 or page.bytes <= 0
end

local BULKY = { body = true, journal = true }

-- Every field counts, even one that is emptied, because Redis has spent the time to copy it.
local function add(page, entry, whole)
  local fields = entry[2]
  for i = 2, #fields, 2 do
    page.bytes = page.bytes - #fields[i]
    if not whole and BULKY[fields[i - 1]] then
      fields[i] = ''
    end
  end
  page.room = page.room - 1
  table.insert(page.entries, entry)
end

-- Returns {the entries, 1 if more may follow or else 0}. `wants_whole` is asked about each entry's fields.
local function fill(page, command, stream, from, to, wants_whole)
  while not is_full(page) do
    local entry = redis.call(command, stream, from, to, 'COUNT', 1)[1]
    if not entry then
      return { page.entries, 0 }
    end
    add(page, entry, wants_whole(entry[2]))
    from = '(' .. entry[1]
  end
  return { page.entries, 1 }
end

local function never()
  return false
end

local function field_of(entry, name)
  for i = 1, #entry[2], 2 do
    if entry[2][i] == name then
      return entry[2][i + 1]
    end
  end
  return ''
end
