-- Adds a notification to `signals` or `news`, which names the things that its readers should look at
-- again. Notifications are numbered, so a reader that has missed one knows it, and looks at everything.
-- The field that counts them, `rings:<stream>`, is part of the storage format.
local function notify(meta, stream, names)
  local number = redis.call('HINCRBY', meta, 'rings:' .. string.match(stream, '%a+$'), 1)
  redis.call('XADD', stream, 'MAXLEN', '~', '1000', '*', 'number', number, 'names', names)
end

local function roster_changed(meta, signals)
  redis.call('HINCRBY', meta, 'roster', 1)
  notify(meta, signals, 'roster')
end
