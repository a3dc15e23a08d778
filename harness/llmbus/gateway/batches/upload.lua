-- Appends a piece to an upload, which expires soon unless another piece follows. Returns false if
-- the earlier pieces have expired. files.py runs it.
local content, number, piece, seconds = KEYS[1], tonumber(ARGV[1]), ARGV[2], ARGV[3]

local count = redis.call('LLEN', content)
if count < number then return false end
-- If the list is longer already, this call is a retry and the piece is there.
if count == number then redis.call('RPUSH', content, piece) end
return redis.call('EXPIRE', content, seconds)
