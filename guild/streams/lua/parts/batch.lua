-- A numbered batch of effects, applied at most once. `effects.py` writes them.
--
-- KEYS  the nine below, then every other key that a check or an effect names by its index
-- ARGV  1 the batch's number, 2 how long it is remembered (ms), 3 the directory version that it was
--       built on, 4 and 5 for the script's own checks, 6 the effects, as one JSON list in which each is:
--       count of what follows, name, key index, arguments
--       A null in that list stands for the next value. 7 lists the values' lengths, and 8 is all of them.
--
-- A name in capitals is that Redis command. A guard that fails skips everything up to its `end`.
--include clock
--include notify
--include pause
--include transcript
--include types
local META, WRITER, TIMERS, TIMER_DATA, SIGNALS, NEWS, WAITING, CANCELLED, LEASES = unpack(KEYS, 1, 9)

local PAUSED = 1e13 -- further off than any real due time
local notifications = {}

local function notify_later(stream, name)
  notifications[stream] = notifications[stream] or {}
  table.insert(notifications[stream], name)
end

-- The id of a delayed send's timer ends with "@" and its recipient, whose backlog it counts towards.
local function count_delayed(id, change)
  local agent = string.match(id, '@(.+)')
  if agent and redis.call('HINCRBY', META, 'delayed:' .. agent, change) <= 0 then
    redis.call('HDEL', META, 'delayed:' .. agent)
  end
end

local function remove_timer(id)
  redis.call('HDEL', TIMER_DATA, id)
  local removed = redis.call('ZREM', TIMERS, id) == 1
  if removed then
    count_delayed(id, -1)
  end
  return removed
end

-- Workers learn of far timers from their heartbeat.
local function announce_timer(id, delay)
  if delay < 2000 and redis.call('ZRANK', TIMERS, id) == 0 then
    notify_later(SIGNALS, 'timers')
  end
end

local guards = {}

function guards.claim(_, id)
  return remove_timer(id)
end

function guards.pending(_, id)
  return redis.call('ZSCORE', TIMERS, id)
end

function guards.due(_, id)
  local due = redis.call('ZSCORE', TIMERS, id)
  return due and tonumber(due) <= guild_time(META)
end

function guards.before(_, time)
  return guild_time(META) < tonumber(time)
end

function guards.reached(_, time)
  return guild_time(META) >= tonumber(time)
end

function guards.equals(hash, field, value)
  return (redis.call('HGET', hash, field) or '') == value
end

function guards.differs(hash, field, value)
  return redis.call('HGET', hash, field) ~= value
end

function guards.fits(hash, field, most)
  return redis.call('HGET', hash, field) or redis.call('HLEN', hash) < tonumber(most)
end

function guards.exists(key)
  return redis.call('EXISTS', key) == 1
end

function guards.missing(key)
  return redis.call('EXISTS', key) == 0
end

function guards.take(stream, id)
  return redis.call('XDEL', stream, id) == 1
end

function guards.uncancelled(_, conversation)
  return not redis.call('ZSCORE', CANCELLED, conversation)
end

function guards.once(key, ttl, use)
  if redis.call('SET', key, use, 'NX', 'PX', ttl) then
    return true
  end
  return false, redis.call('GET', key)
end

function guards.latest(key, id)
  return string.match(redis.call('GET', key) or id, '^[^:]*') == id
end

function guards.marked(marks, source, before, after)
  local mark = redis.call('HGET', marks, source) or '0-0'
  if mark ~= before then
    return false, mark
  end
  return redis.call('HSET', marks, source, after)
end

-- Passes if another writer's batch was never applied, and makes sure that it never will be.
function guards.unsent(writer, number, ttl)
  if string.find(redis.call('GET', writer) or '', '^' .. number .. ' ok') then
    return false
  end
  return redis.call('SET', writer, digits(number + 1) .. ' closed', 'PX', ttl)
end

local effects = {}

effects.notify = notify_later

-- Adds to a capped, expiring log, and tells the clients that follow it.
local function append(log, length, ttl, ...)
  redis.call('XADD', log, 'MAXLEN', length, '*', ...)
  redis.call('PEXPIRE', log, ttl)
  notify_later(NEWS, string.match(log, '}:(.*)'))
end

local last_event

function effects.event(log, length, ttl, name, conversation, ends, body, thread)
  last_event = { 'type', name, 'conversation', conversation, 'ends', ends, 'body', body }
  if thread ~= '' then
    last_event[9], last_event[10] = 'thread', thread
  end
  append(log, length, ttl, unpack(last_event))
end

-- A turn's answer replaces its draft. An alert that ends it leaves the draft as an entry.
function effects.transcribe(key, most, most_bytes, ttl, abridged)
  local _, name, _, conversation, _, ends, _, body = unpack(last_event)
  local function add(kind, ending, text)
    local entry = table.concat({ digits(guild_time(META)), kind, conversation, ending, text }, ' ')
    transcript.add(key, most, most_bytes, entry)
  end
  if name == '(chunk)' then
    transcript.extend_draft(key, conversation, most_bytes / 4, body)
  elseif name == '(reset)' then
    transcript.take_draft(key, conversation)
  else
    local draft = ends == '1' and transcript.take_draft(key, conversation) or ''
    if draft ~= '' and name == 'SystemAlert' then
      add('(stopped)', '0', draft)
    end
    add(name, ends, abridged == '' and body or abridged)
  end
  redis.call('PEXPIRE', key, ttl)
end

function effects.seed(key, ...)
  transcript.seed(key, { ... })
end

function effects.outcome(log, ttl, name, body)
  append(log, '1', ttl, 'type', name, 'body', body)
end

function effects.message(stream, key, head, body)
  redis.call('XADD', stream, '*', 'key', key, 'head', head, 'body', body)
end

local outgoing = {}

function effects.forward(outbox, sizes, call)
  outgoing[outbox] = outgoing[outbox] or { sizes = KEYS[sizes] }
  table.insert(outgoing[outbox], call)
end

-- A courier goes on until an outbox is empty, so only the first entry needs a signal.
local function fill_outboxes()
  for outbox, calls in pairs(outgoing) do
    local target, entry = string.match(outbox, '%d+$'), table.concat(calls, '\n')
    redis.call('XADD', outbox, '*', 'body', entry)
    redis.call('HINCRBY', calls.sizes, 'added', 1)
    if redis.call('HINCRBY', calls.sizes, target, #entry) == #entry then
      notify_later(SIGNALS, 'outbox:' .. target)
    end
  end
end

function effects.roster_changed()
  roster_changed(META, SIGNALS)
end

-- Never postpones a timer that is already set.
function effects.set_timer(_, id, delay, data)
  if redis.call('ZADD', TIMERS, 'LT', digits(guild_time(META) + delay), id) == 1 then
    count_delayed(id, 1)
  end
  redis.call('HSET', TIMER_DATA, id, data)
  announce_timer(id, tonumber(delay))
end

function effects.set_timer_at(_, id, due, data)
  effects.set_timer(_, id, math.max(due - guild_time(META), 0), data)
end

-- Moves a due timer to the next multiple of its period, so that an interval never drifts.
function effects.repeat_timer(_, id, period)
  local now = guild_time(META)
  local delay = period - (now - redis.call('ZSCORE', TIMERS, id)) % period
  redis.call('ZADD', TIMERS, digits(now + delay), id)
  announce_timer(id, delay)
end

function effects.remove_timer(_, id)
  remove_timer(id)
end

-- A paused timer's score is the time that it has left, plus PAUSED for each pause. So the first pause and
-- the last resume together add the time between them, however many overlap.
function effects.shift_timer(_, id, direction)
  local score = redis.call('ZSCORE', TIMERS, id)
  local pauses = score and math.floor(score / PAUSED + 0.01)
  if score and pauses + direction >= 0 then
    local outermost = math.min(pauses, pauses + direction) == 0
    redis.call('ZADD', TIMERS, digits(score + direction * (PAUSED - (outermost and guild_time(META) or 0))), id)
  end
end

function effects.advance_clock(_, by)
  notify_later(SIGNALS, 'clock:' .. digits(redis.call('HINCRBY', META, 'skew', by)))
end

function effects.raise_to(hash, field, number)
  if tonumber(redis.call('HGET', hash, field) or 0) < tonumber(number) then
    redis.call('HSET', hash, field, number)
  end
end

function effects.stamp(hash, field)
  redis.call('HSET', hash, field, digits(guild_time(META)))
end

-- No two stamps of one script are equal, so the hash's fields can be put in order.
local stamps = 0

function effects.stamp_latest(hash, field)
  local time, skew = redis.call('TIME'), guild_time(META) - server_time()
  stamps = math.max(stamps + 1, (time[1] * 1000 + skew) * 1000 + time[2])
  redis.call('HSET', hash, field, digits(stamps))
end

-- Writes a field of a live journal once, with the time in front, and wakes its handler. The count
-- lets that handler mark itself as waiting only if it has read every field that was written in this way.
function effects.tell(journal, id, field, value)
  local stamped = digits(guild_time(META)) .. ' ' .. value
  if redis.call('EXISTS', journal) == 1 and redis.call('HSETNX', journal, field, stamped) == 1 then
    redis.call('HINCRBY', journal, 'told', 1)
    redis.call('HDEL', WAITING, id)
    notify_later(SIGNALS, 'journal:' .. id .. ':' .. field)
  end
end

function effects.cancel(delayed, conversation, ttl)
  redis.call('ZADD', CANCELLED, digits(server_time() + ttl), conversation)
  for _, id in ipairs(redis.call('SMEMBERS', delayed)) do
    remove_timer(id)
  end
  redis.call('DEL', delayed)
  notify_later(SIGNALS, 'cancel:' .. conversation)
end

-- Keeps an index of keys that expire. It forgets them as they do, and goes with the last.
function effects.list_until(index, name, ttl)
  redis.call('ZREMRANGEBYSCORE', index, '-inf', digits(server_time()))
  redis.call('ZADD', index, digits(server_time() + ttl), name)
  redis.call('PEXPIRE', index, ttl)
end

-- Statistics must never fail a commit, even if somebody has edited or removed a part of them.
function effects.count(counts, field, amount)
  redis.pcall('HINCRBY', counts, field, amount)
end

-- An entry's id is the count of all rows so far, which lets the log be capped by rows.
function effects.log(stream, count, keep, rows)
  local total = redis.pcall('HINCRBY', META, 'logged', count)
  if type(total) == 'number' then
    local oldest = digits(math.max(total - keep + 1, 0))
    redis.pcall('XADD', stream, 'MINID', oldest, digits(total) .. '-0', 'rows', rows)
  end
end

local function read_effects()
  local args, lengths, values = cjson.decode(ARGV[6]), cjson.decode(ARGV[7]), ARGV[8]
  local null, sub, taken, last = cjson.null, string.sub, 0, 0
  for i = 1, #args do
    if args[i] == null then
      local first = last + 1
      taken = taken + 1
      last = last + (lengths[taken] or 0)
      args[i] = sub(values, first, last)
    end
  end
  assert(taken == #lengths, 'An effect lacks a value. Nothing was written.')
  return args
end

local function apply()
  local reply, skipping, guard_count = { 'ok' }, 0, 0
  local args = read_effects()
  local first, argc = 1, #args
  while first <= argc do
    local last = first + args[first]
    local name, key = args[first + 1], KEYS[args[first + 2]]
    if guards[name] then
      guard_count = guard_count + 1
      local passed, found
      if skipping == 0 then
        passed, found = guards[name](key, unpack(args, first + 3, last))
      end
      if found then
        table.insert(reply, digits(guard_count) .. '=' .. found)
      end
      if not passed then
        skipping = skipping + 1
        table.insert(reply, digits(guard_count))
      end
    elseif skipping > 0 then
      skipping = name == 'end' and skipping - 1 or skipping
    elseif effects[name] then
      effects[name](key, unpack(args, first + 3, last))
    elseif name ~= 'end' then
      redis.call(name, key, unpack(args, first + 3, last))
    end
    first = last + 1
  end
  fill_outboxes()
  for stream, names in pairs(notifications) do
    notify(META, stream, table.concat(names, ' '))
  end
  return table.concat(reply, ' ')
end

-- A backup empties the outboxes during its pause, with a writer that has the pause's id.
local function is_the_backup(pause)
  return string.match(pause, '%x+$') == string.match(WRITER, '%x+$')
end

-- Scripts do not roll back, so all checks run before the first write. `check` gets the number of the
-- writer's last batch, and returns a refusal or nil. A repeat gets the first call's reply, whatever
-- that was, so a late copy of a refused batch cannot be applied either.
local function run_batch(check)
  local number = tonumber(ARGV[1])
  local last, reply = string.match(redis.call('GET', WRITER) or '0 ', '^(%d+) (.*)$')
  last = tonumber(last)
  if number < last then
    return 'old'
  elseif number > last then
    local wrong = wrong_type()
    local version, pause = unpack(redis.call('HMGET', META, 'version', 'pause'))
    reply = (wrong and 'wrongtype ' .. wrong)
      or check(last)
      or (version ~= ARGV[3] and 'stale')
      or (is_paused(META, pause) and not is_the_backup(pause) and 'paused')
      or apply()
  end
  -- A repeat writes too, which gives a WAIT that follows it something to wait for.
  redis.call('SET', WRITER, ARGV[1] .. ' ' .. reply, 'PX', ARGV[2])
  return reply
end
