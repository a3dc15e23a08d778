-- Adds a piece to an upload, which expires soon unless another piece follows.
-- Returns false if the earlier pieces have expired.
local content, number, piece, seconds = KEYS[1], tonumber(ARGV[1]), ARGV[2], ARGV[3]

local count = redis.call('LLEN', content)
if count < number then return false end
if count == number then redis.call('RPUSH', content, piece) end -- or this call is a repeat
return redis.call('EXPIRE', content, seconds)
