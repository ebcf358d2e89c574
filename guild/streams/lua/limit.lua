#!lua flags=allow-oom
-- Gives a permit of a limit to the first in line if there is room, or takes one back.
--
-- KEYS     meta, heartbeats, workers, signals, timers, timer data, the limit's permits, its line
-- ARGV     "take" or "release", the limit's name, the permit, when it was first wanted,
--          the concurrency, the rate's count (both 0 for none), the rate's period (ms)
-- Returns  1 if the permit is now held, -1 if a backup has paused the guild's writes, else 0
--
-- A permit is "<worker> <tenure> <number>". Its score is +inf while its step runs. After that it counts
-- against the rate for one more period, since the service may have seen the call at any moment of the step.
--include check_types
--include clock
--include notify
--include pause
local meta, heartbeats, workers, signals, timers, timer_data, permits, line = unpack(KEYS)
local name, permit = 'limit:' .. ARGV[2], ARGV[3]
local concurrency, count, period = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local now, LONG = guild_time(meta), '2592000000'

local function is_alive(holder)
  local worker, tenure = string.match(holder, '^(%S+) (%S+)')
  return tonumber(redis.call('ZSCORE', heartbeats, worker) or 0) > server_time()
    and string.find(redis.call('HGET', workers, worker) or '', tenure, 1, true)
end

local function is_held(holder)
  return redis.call('ZSCORE', permits, holder) == 'inf'
end

local function release(holder)
  if period > 0 then
    redis.call('ZADD', permits, digits(now + period + 1), holder)
  else
    redis.call('ZREM', permits, holder)
  end
end

local function held()
  return redis.call('ZCOUNT', permits, '+inf', '+inf')
end

local function has_room()
  return (concurrency == 0 or held() < concurrency) and (count == 0 or redis.call('ZCARD', permits) < count)
end

local function wake_the_line()
  if redis.call('EXISTS', line) == 1 then
    notify(meta, signals, name)
  end
end

local function is_first()
  redis.call('ZADD', line, 'NX', ARGV[4], permit)
  redis.call('PEXPIRE', line, LONG)
  local first, dropped = redis.call('ZRANGE', line, 0, 0)[1], false
  while first and first ~= permit and not is_alive(first) do
    redis.call('ZREM', line, first)
    first, dropped = redis.call('ZRANGE', line, 0, 0)[1], true
  end
  if dropped and first ~= permit then
    wake_the_line()
  end
  return first == permit
end

local function take()
  redis.call('ZREMRANGEBYSCORE', permits, '-inf', digits(now))
  if not is_first() then
    return 0
  end
  if not has_room() then
    for _, holder in ipairs(redis.call('ZRANGEBYSCORE', permits, '+inf', '+inf')) do
      if not is_alive(holder) then
        release(holder)
      end
    end
  end
  if has_room() then
    redis.call('ZREM', line, permit)
    redis.call('ZADD', permits, '+inf', permit)
    wake_the_line()
    return 1
  end
  local next_free = redis.call('ZRANGE', permits, 0, 0, 'WITHSCORES')[2]
  if count > 0 and next_free ~= 'inf' and redis.call('ZCARD', permits) >= count then
    if redis.call('ZADD', timers, 'LT', 'CH', next_free, name) == 1 then
      redis.call('HSET', timer_data, name, '{"kind":"limit"}')
      notify(meta, signals, 'timers')
    end
  end
  return 0
end

if is_paused(meta, redis.call('HGET', meta, 'pause')) then
  return -1
end
local result = 0
if ARGV[1] == 'release' then
  redis.call('ZREM', line, permit)
  if is_held(permit) then
    release(permit)
  end
  wake_the_line()
else
  result = is_held(permit) and 1 or take()
end
redis.call('PEXPIRE', permits, held() > 0 and LONG or digits(period + 1000))
return result
