#!lua flags=no-writes
-- Reads the guild's description and its agents at one moment.
--
-- KEYS     meta, directory
-- Returns  {{format, generation, version, description}, {AgentInfo…}}
return {
  redis.call('HMGET', KEYS[1], 'format', 'generation', 'version', 'about'),
  redis.call('HVALS', KEYS[2]),
}
