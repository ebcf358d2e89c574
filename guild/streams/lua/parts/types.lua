-- Scripts do not roll back, and a command fails on a key of the wrong type. So every script that writes
-- checks all its keys first. A key's type follows from the first word of its name, as in `keys.py`.
local TYPES = {
  meta = 'hash', directory = 'hash', workers = 'hash', leases = 'hash', ['timer-data'] = 'hash',
  schedule = 'hash', waiting = 'hash', counts = 'hash', state = 'hash', progress = 'hash',
  journal = 'hash', session = 'hash', questions = 'hash', ['waiting-at'] = 'hash', map = 'hash',
  early = 'hash', transcript = 'hash', threads = 'hash', titles = 'hash', outboxes = 'hash',
  marks = 'hash',
  heartbeats = 'zset', timers = 'zset', cancelled = 'zset', topics = 'zset', ['kept-for'] = 'zset',
  permits = 'zset', line = 'zset',
  inbox = 'stream', dead = 'stream', handled = 'stream', signals = 'stream', news = 'stream',
  topic = 'stream', events = 'stream', pieces = 'stream', outcomes = 'stream', kept = 'stream',
  nudge = 'stream', outbox = 'stream', arrivals = 'stream',
  delayed = 'set', moves = 'list', once = 'string', writer = 'string',
}

-- Returns "<key> <its type> <the right type>" for the first key that is wrong. The last key is `absent`.
local function wrong_type()
  for i = 1, #KEYS - 1 do
    local found, right = redis.call('TYPE', KEYS[i])['ok'], TYPES[string.match(KEYS[i], '}:([%a-]+)')]
    if found ~= 'none' and found ~= right then
      return KEYS[i] .. ' ' .. found .. ' ' .. tostring(right)
    end
  end
end
