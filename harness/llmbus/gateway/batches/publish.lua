-- Writes a file's record, lists it and extends the expiry of its pieces, all in one step, so that a
-- killed gateway leaves no lasting pieces of an unlisted file. Returns false if the pieces have
-- gone. files.py runs it.
local file, content, index = KEYS[1], KEYS[2], KEYS[3]
local id, description, size, expires_at, now = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]

if size ~= '0' and redis.call('EXISTS', content) == 0 then return false end
redis.call('SET', file, description) -- A full Redis refuses only a script's first write.
redis.call('EXPIREAT', file, expires_at)
redis.call('EXPIREAT', content, expires_at)
redis.call('ZREMRANGEBYSCORE', index, 0, now)
redis.call('ZADD', index, expires_at, id)
return true
