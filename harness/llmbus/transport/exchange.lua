-- Everything that a worker tells the queue or takes from it, in one atomic round trip.
--
-- An entry of the requests stream is read by any worker, described to this script ("filed"), and
-- then waits in a sorted set, outside the group's pending list. Taking it makes it pending again,
-- so the pending list holds only work in hand, and an entry's idle time there is its lease.
--
-- Running the same call twice does no harm, since a worker repeats one whose answer it missed.
-- ARGV[1] is the call (exchange.py has its fields), ARGV[2] the keys, the rest requests to add.

local call, K = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local me, group, limits = call.worker, call.group, call.limits
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local AT_ONCE = '-inf' -- the rank of an entry that needs no room, only a reply
local lost, gone, cancelled, orphans, taken = {}, {}, {}, {}, {}
local work_added = false

-- A first write that needs no memory lets the rest run on a full server, which it then relieves.
redis.call('HDEL', K.meta, '')

local function signal(kind)
  redis.call('XADD', K.signals, 'MAXLEN', '~', 100, '*', 'kind', kind)
end

local function job_of(entry)
  local flat, job = redis.call('HGETALL', K.job .. entry), {}
  for i = 1, #flat, 2 do job[flat[i]] = flat[i + 1] end
  return job
end

-- Padded, so that entries of equal rank sort by age.
local function sortable(entry)
  local ms, seq = entry:match('(%d+)-(%d+)')
  return string.rep('0', 20 - #ms) .. ms .. string.rep('0', 20 - #seq) .. seq
end

local function entry_of(member)
  return member:sub(1, 20):match('0*(%d+)') .. '-' .. member:sub(21):match('0*(%d+)')
end

local function milliseconds(entry) return tonumber(entry:match('%d+')) end

local function enqueue(entry, job)
  local urgent = job.quick or job.cancelled or job.refusal
  redis.call('XACK', K.requests, group, entry)
  redis.call('HDEL', K.job .. entry, 'holder')
  redis.call('ZADD', K.waiting, urgent and AT_ONCE or -job.priority, sortable(entry))
  redis.call('HINCRBY', K.meta, 'waiting_bytes', job.bytes)
  if job.deadline then redis.call('ZADD', K.deadlines, job.deadline, entry) end
  work_added = true
end

local function remove(entry, job)
  redis.call('XACK', K.requests, group, entry)
  redis.call('XDEL', K.requests, entry)
  redis.call('DEL', K.job .. entry, K.journal .. entry)
  if job.reply then
    redis.call('HDEL', K.active, job.reply)
    redis.call('SREM', K.named .. job.id, entry)
  end
end

-- Returns the model that the queue serves, or its format, if this worker does not fit it.
local function join(beat)
  local meta = redis.call('HMGET', K.meta, 'model', 'format')
  if meta[2] and tonumber(meta[2]) > call.format then return 'format ' .. meta[2] end
  if meta[1] and meta[1] ~= beat.model then
    local staffed = redis.call('ZCOUNT', K.leases, now, '+inf') > 0
    if staffed or redis.call('XLEN', K.requests) > 0 then return meta[1] end
  end
  redis.call('HSET', K.meta, 'model', beat.model, 'format', call.format)
  redis.pcall('XGROUP', 'CREATE', K.requests, group, 0, 'MKSTREAM') -- fails if it is there
  redis.call('ZADD', K.leases, now + limits.lease, me)
  redis.call('HSET', K.workers, me, beat.description)
end

local function forget(worker)
  -- Deleting a consumer throws its pending entries away, so that waits until they are reclaimed.
  if #redis.call('XPENDING', K.requests, group, '-', '+', 1, worker) > 0 then
    redis.call('ZADD', K.leases, 0, worker)
    return
  end
  redis.call('XGROUP', 'DELCONSUMER', K.requests, group, worker)
  redis.call('ZREM', K.leases, worker)
  redis.call('HDEL', K.workers, worker)
end

-- Returns the name of this worker's term as holder, or false.
local function hold_channel(pattern, wanted)
  local key = K.channel .. pattern
  local holder, expiry, term = unpack(redis.call('HMGET', key, 'holder', 'expiry', 'term'))
  if not wanted then
    if holder == me then
      redis.call('DEL', key)
      signal('channel')
    end
    return false
  end
  if holder ~= me then
    if holder and tonumber(expiry) > now then return false end
    term = tostring(now)
  end
  redis.call('HSET', key, 'holder', me, 'expiry', now + limits.lease, 'term', term)
  return term
end

local function write(w)
  local job = job_of(w.entry)
  if job.holder ~= w.holder then
    -- With no trace of the request or of its reply, the server has lost its data.
    local vanished = not job.reply and redis.call('EXISTS', w.reply) == 0
    table.insert(vanished and gone or lost, w.holder)
    return
  end
  local stored = redis.call('XLEN', job.reply)
  if stored < w.events_before or redis.call('STRLEN', K.journal .. w.entry) < w.journal_before then
    enqueue(w.entry, job) -- the server lost its last writes: go on from what it does have
    table.insert(lost, w.holder)
    return
  end

  if #w.journal > 0 then redis.call('SETRANGE', K.journal .. w.entry, w.journal_before, w.journal) end
  for i = stored - w.events_before + 1, #w.events do
    -- An event's id follows from its number, so a reader's place outlives even a loss of data.
    local id = '1-' .. (w.events_before + i - 1)
    redis.call('XADD', job.reply, id, 'json', w.events[i], 'v', call.format)
    if job.channel then redis.pcall('PUBLISH', job.channel, w.events[i]) end
  end
  local final = w.outcome == 'finished'
  redis.call('EXPIRE', job.reply, (final and job.channel and limits.memory) or limits.reply_ttl)

  if final then
    remove(w.entry, job)
  elseif w.outcome == 'returned' then
    enqueue(w.entry, job)
  else
    redis.call('XCLAIM', K.requests, group, me, 0, w.entry, 'JUSTID')
    if job.cancelled then table.insert(cancelled, w.holder) end
  end
end

local function add(addition, data)
  if not redis.call('SET', K.added .. addition.token, 1, 'NX', 'EX', limits.memory) then return end
  local entry = redis.call('XADD', K.requests, '*', 'json', data, 'v', call.format)
  for _, field in ipairs({ 'channel', 'origin' }) do
    if addition[field] then redis.call('HSET', K.job .. entry, field, addition[field]) end
  end
end

local function cancel(id, entry)
  redis.call('SET', K.cancel .. id, sortable(entry), 'PX', 3 * limits.lease)
  for _, target in ipairs(redis.call('SMEMBERS', K.named .. id)) do
    if sortable(target) < sortable(entry) then
      redis.call('HSET', K.job .. target, 'cancelled', 1)
      if redis.call('ZADD', K.waiting, 'XX', 'CH', AT_ONCE, sortable(target)) == 0 then
        signal('cancel')
      end
    end
  end
end

local function is_full(bytes)
  local waiting = redis.call('ZCOUNT', K.waiting, '(-inf', '+inf') - call.room
  local waiting_bytes = tonumber(redis.call('HGET', K.meta, 'waiting_bytes') or 0)
  return waiting >= limits.waiting or (waiting >= 0 and waiting_bytes + bytes > limits.waiting_bytes)
end

local function file(arrival)
  local entry = arrival.entry
  local job = job_of(entry)
  if job.reply or redis.call('XACK', K.requests, group, entry) == 0 then return end
  if arrival.cancels then
    cancel(arrival.id, entry)
    return remove(entry, job)
  end

  job.origin = job.origin or entry
  job.id = arrival.id or job.origin
  local reply = job.channel and K.relayed .. job.origin or K.reply .. job.id
  if redis.call('EXISTS', reply) == 1 or redis.call('HSETNX', K.active, reply, entry) == 0 then
    return remove(entry, job) -- this id has run, or is running
  end
  job.reply, job.priority, job.bytes = reply, arrival.priority, arrival.bytes
  job.deadline = arrival.timeout and milliseconds(job.origin) + arrival.timeout
  job.quick = arrival.quick and 1
  job.refusal = not job.quick and is_full(job.bytes) and 'overloaded' or nil
  job.cancelled = (redis.call('GET', K.cancel .. job.id) or '') > sortable(entry) and 1 or nil

  local fields = {}
  for field, value in pairs(job) do
    table.insert(fields, field)
    table.insert(fields, value)
  end
  redis.call('HSET', K.job .. entry, unpack(fields))
  redis.call('SADD', K.named .. job.id, entry)
  enqueue(entry, job)
end

local function body(entry)
  local found = redis.call('XRANGE', K.requests, entry, entry)[1]
  return found and found[2] or {}
end

local function reclaim()
  local idle = redis.call('XPENDING', K.requests, group, 'IDLE', limits.lease, '-', '+', 1000)
  for _, pending in ipairs(idle) do
    local entry, job = pending[1], job_of(pending[1])
    if not job.reply then -- its reader died before filing it
      redis.call('XCLAIM', K.requests, group, me, 0, entry, 'JUSTID')
      table.insert(orphans, { entry, body(entry) })
    elseif pending[3] >= tonumber(job.lease) then
      if redis.call('HINCRBY', K.job .. entry, 'deaths', 1) == limits.deliveries then
        job.refusal = 'dead'
        redis.call('HSET', K.job .. entry, 'refusal', job.refusal)
        redis.call('XADD', K.dead, 'MAXLEN', '~', 1000, '*', 'entry', entry, 'v', call.format,
          unpack(body(entry), 1, math.min(#body(entry), 16)))
      end
      enqueue(entry, job)
    end
  end
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, '-inf', '(' .. now)) do
    forget(worker)
  end
end

local function take(member, job, alone)
  local entry = entry_of(member)
  local holder = call.token .. '/' .. entry
  redis.call('ZREM', K.waiting, member)
  if job.deadline then redis.call('ZREM', K.deadlines, entry) end
  redis.call('HINCRBY', K.meta, 'waiting_bytes', 0 - job.bytes)
  redis.call('HSET', K.job .. entry, 'holder', holder, 'lease', limits.lease)
  redis.call('XCLAIM', K.requests, group, me, 0, entry, 'FORCE', 'JUSTID')
  local chunks = {}
  for i, event in ipairs(redis.call('XRANGE', job.reply, '-', '+')) do chunks[i] = event[2][2] end
  job.entry, job.holder, job.alone = entry, holder, alone
  job.age = now - milliseconds(job.origin)
  local journal = redis.call('GET', K.journal .. entry) or ''
  table.insert(taken, { cjson.encode(job), body(entry), journal, chunks })
end

local function take_all()
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', K.deadlines, '-inf', now, 'LIMIT', 0, 256)) do
    redis.call('ZADD', K.waiting, 'XX', AT_ONCE, sortable(entry))
    redis.call('ZREM', K.deadlines, entry)
  end
  local count, bytes = 0, 0
  local first = redis.call('ZRANGE', K.waiting, 0, call.room + 255, 'WITHSCORES')
  for i = 1, #first, 2 do
    local job = job_of(entry_of(first[i]))
    local alone = false
    if not job.reply then -- someone deleted its record
      redis.call('ZREM', K.waiting, first[i])
    else
      if first[i + 1] ~= AT_ONCE then
        count = count + 1
        local bar = call.bars[count - call.room]
        if count > call.room and not (bar and tonumber(job.priority) > bar) then return end
        -- Workers died under it twice. Alone, it cannot take others along if it is the cause.
        alone = tonumber(job.deaths or 0) >= 2
        if alone and not (call.idle and count == 1) then return end
      end
      take(first[i], job, alone)
      bytes = bytes + job.bytes
      if alone or bytes > limits.batch_bytes then return end
    end
  end
end

local beat, term = call.beat, false
if beat then
  local other = join(beat)
  if other then return { other } end
  term = hold_channel(beat.channel, not beat.leaving)
end
for _, w in ipairs(call.writes) do write(w) end
for i, addition in ipairs(call.additions) do add(addition, ARGV[2 + i]) end
for _, arrival in ipairs(call.arrivals) do file(arrival) end
if beat and beat.reclaim then reclaim() end
if call.taking then take_all() elseif beat and beat.leaving then forget(me) end

local waiting = redis.call('ZCARD', K.waiting)
if work_added and waiting > 0 then signal('work') end
local due = redis.call('ZRANGE', K.deadlines, 0, 0, 'WITHSCORES')[2]
local hurried = waiting > 0 and redis.call('ZCOUNT', K.waiting, AT_ONCE, AT_ONCE) > 0
local call_again = (hurried and 0) or (due and math.max(0, due - now)) or -1
return { false, term, lost, gone, cancelled, orphans, taken, waiting, call_again }
