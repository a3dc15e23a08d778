-- Stores a batch's record, appends results to its output and error files, and renews its lease.
-- Commits are numbered: if another gateway's came first, this changes nothing and returns false.
-- Otherwise it returns the time when the batch was cancelled, or 0. store.py runs it.
local batch, lease = KEYS[1], KEYS[2]
local number, state, expires_at, lease_seconds = tonumber(ARGV[1]), ARGV[2], ARGV[5], ARGV[6]

local last = tonumber(redis.call('HGET', batch, 'commits') or 0)
if redis.call('EXISTS', batch) == 0 or number ~= last + 1 then return false end

-- KEYS[3] and ARGV[3] are the output's key and new lines, and [4] are those of the errors.
for file = 3, 4 do
  if ARGV[file] ~= '' then redis.call('RPUSH', KEYS[file], ARGV[file]) end
  redis.call('EXPIREAT', KEYS[file], expires_at)
end
redis.call('HSET', batch, 'commits', number, 'batch', state)
redis.call('EXPIREAT', batch, expires_at)
redis.call('SET', lease, 1, 'EX', lease_seconds)
return tonumber(redis.call('HGET', batch, 'cancelling_at') or 0)
