-- Stores a batch's state together with its further lines, unless another commit has come first.
-- Returns false then; and otherwise when the batch was cancelled, or 0.
local batch, lease = KEYS[1], KEYS[2]
local number, state, expires_at, lease_seconds = tonumber(ARGV[1]), ARGV[2], ARGV[5], ARGV[6]

local last = tonumber(redis.call('HGET', batch, 'commits') or 0)
if redis.call('EXISTS', batch) == 0 or number ~= last + 1 then return false end

for file = 3, 4 do -- its output and its errors: their keys and their lines have the same places
  if ARGV[file] ~= '' then redis.call('RPUSH', KEYS[file], ARGV[file]) end
  redis.call('EXPIREAT', KEYS[file], expires_at)
end
redis.call('HSET', batch, 'commits', number, 'batch', state)
redis.call('EXPIREAT', batch, expires_at)
redis.call('SET', lease, 1, 'EX', lease_seconds)
return tonumber(redis.call('HGET', batch, 'cancelling_at') or 0)
