-- A thread's transcript is one hash, so that it is read, expired and removed as a whole. Its fields:
--   <n>                  an entry: "<time> <type> <conversation> <1 if it ends a turn, else 0> <body>"
--   first, next, size    the number of the oldest entry and of the next one, and the bytes of all entries
--   d<n>                 the blocks of the draft, which is the text that has been streamed for the open turn
--   draft                "<conversation> <blocks> <bytes>"
--   seeded               present once the history from before transcripts has been put in front
local transcript = {}
local BLOCK = 1024

function transcript.add(key, most, most_bytes, entry)
  local first, next, size = unpack(redis.call('HMGET', key, 'first', 'next', 'size'))
  first, next, size = tonumber(first or 0), tonumber(next or 0), tonumber(size or 0) + #entry
  while first < next and (next - first >= tonumber(most) or size > tonumber(most_bytes)) do
    size = size - #(redis.call('HGET', key, digits(first)) or '')
    redis.call('HDEL', key, digits(first))
    first = first + 1
  end
  redis.call('HSET', key, digits(next), entry, 'first', digits(first), 'next', digits(next + 1), 'size', digits(size))
end

-- Puts entries in front of all others. They come newest first.
function transcript.seed(key, entries)
  if redis.call('HSETNX', key, 'seeded', 1) == 1 then
    for _, entry in ipairs(entries) do
      redis.call('HSET', key, digits(redis.call('HINCRBY', key, 'first', -1)), entry)
      redis.call('HINCRBY', key, 'size', #entry)
    end
  end
end

local function draft_of(key)
  local owner, blocks, size = string.match(redis.call('HGET', key, 'draft') or '', '^(%S+) (%d+) (%d+)$')
  return owner, tonumber(blocks or 0), tonumber(size or 0)
end

-- Removes a conversation's draft, and returns its text.
function transcript.take_draft(key, conversation)
  local owner, blocks = draft_of(key)
  local texts = {}
  if owner == conversation then
    for n = 1, blocks do
      texts[n] = redis.call('HGET', key, 'd' .. n) or ''
      redis.call('HDEL', key, 'd' .. n)
    end
    redis.call('HDEL', key, 'draft')
  end
  return table.concat(texts)
end

-- Blocks are small, so that a piece costs the same however long the draft is.
function transcript.extend_draft(key, conversation, most_bytes, text)
  local owner, blocks, size = draft_of(key)
  if owner and owner ~= conversation then
    transcript.take_draft(key, owner)
    blocks, size = 0, 0
  end
  size = size + #text
  if size <= tonumber(most_bytes) then
    local last = redis.call('HGET', key, 'd' .. blocks)
    if not last or #last >= BLOCK then
      last, blocks = '', blocks + 1
    end
    redis.call('HSET', key, 'd' .. blocks, last .. text)
  end
  redis.call('HSET', key, 'draft', conversation .. ' ' .. blocks .. ' ' .. digits(size))
end
