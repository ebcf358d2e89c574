--include types
local wrong = wrong_type()
if wrong then
  return redis.error_reply('WRONGTYPE ' .. wrong)
end
