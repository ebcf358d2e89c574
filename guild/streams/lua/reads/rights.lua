#!lua flags=no-writes
-- Finds the calls that this user may not make, without making any.
--
-- KEYS     any key of the guild
-- ARGV     the calls, each as its words, with `key` for that key
-- Returns  the commands that would be refused
local refused = {}
for _, call in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(call, '%S+') do
    table.insert(words, word == 'key' and KEYS[1] or word)
  end
  -- Some hosted servers cannot check, and say so with an error.
  local checked, allowed = pcall(function() return redis.acl_check_cmd(unpack(words)) end)
  if checked and not allowed then
    table.insert(refused, words[1])
  end
end
return refused
