#!lua flags=allow-oom
-- Takes the leases of partitions that no other live worker holds, and raises their epochs.
--
-- KEYS     heartbeats, leases
-- ARGV     worker id, tenure id, lease fields…
-- Returns  per lease taken: {field, lease, 1 if its last holder never released it}
--include check_types
--include clock
local heartbeats, leases = unpack(KEYS)
local worker, tenure = ARGV[1], ARGV[2]

local function alive(id)
  return tonumber(redis.call('ZSCORE', heartbeats, id) or 0) > server_time()
end

local taken = {}
if alive(worker) then
  for i = 3, #ARGV do
    local epoch, holder = string.match(redis.call('HGET', leases, ARGV[i]) or '0', '^(%d+) ?(%S*)')
    if holder == '' or holder == worker or not alive(holder) then
      local lease = digits(epoch + 1) .. ' ' .. worker .. ' ' .. tenure
      redis.call('HSET', leases, ARGV[i], lease)
      table.insert(taken, { ARGV[i], lease, holder == '' and 0 or 1 })
    end
  end
end
return taken
