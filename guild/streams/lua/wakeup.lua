#!lua flags=allow-oom
-- Ends a blocked read that includes this stream, even when memory is full.
--
-- KEYS  the reader's nudge stream
--include check_types
redis.call('XADD', KEYS[1], 'MAXLEN', '1', '*', 'nudge', '1')
redis.call('PEXPIRE', KEYS[1], 2000)
