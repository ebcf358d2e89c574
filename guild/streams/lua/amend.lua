#!lua flags=allow-oom
-- Applies a client's effects that add no new work, such as a cancel, even when memory is full.
--
-- KEYS, ARGV  as in parts/batch.lua
-- Returns     "ok [failed guard…]", "stale", "paused", "wrongtype …" or "old"
--include batch

return run_batch(function() end)
