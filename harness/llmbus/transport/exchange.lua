-- Everything that a worker tells the queue or takes from it, in one atomic round trip.
--
-- An entry of the requests stream is read by any worker, described to this script ("filed"), and
-- then waits in a sorted set, outside the group's pending list. Taking it makes it pending again,
-- so the pending list holds only work in hand, and an entry's idle time there is its lease.
--
-- A worker that missed an answer says everything again in its next call, which does no harm.
-- ARGV[1] is the call (exchange.py has its fields), ARGV[2] the keys. The rest are each write's
-- events and journal, and then the requests to add.

local call, K = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local me, group, limits = call.worker, call.group, call.limits
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local AT_ONCE = '-inf' -- the rank of an entry that needs no room, only a reply
local SUSPECT = 2 -- strikes from which a request runs alone
local ORPHAN_MS = 300000 -- for which a deleted request whose worker has died may be sent again
local NOTICE_MS = 600000 + 2 * limits.lease -- for which a cancel waits for a request that it overtook
local ERASED = '!' -- ends such a notice if the request is to leave no reply
local refused, lost, missing, cancelled, unfiled, taken = {}, {}, {}, {}, {}, {}
local answer_bytes, work_added, next_part = 0, false, 3

local function signal(kind)
  redis.call('XADD', K.signals, 'MAXLEN', '~', 100, '*', 'kind', kind)
end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function job_of(entry) return as_table(redis.call('HGETALL', K.job .. entry)) end

-- Padded, so that entries of equal rank sort by age.
local function sortable(entry)
  local ms, seq = entry:match('(%d+)-(%d+)')
  return string.rep('0', 20 - #ms) .. ms .. string.rep('0', 20 - #seq) .. seq
end

local function entry_of(member)
  return member:sub(1, 20):match('0*(%d+)') .. '-' .. member:sub(21):match('0*(%d+)')
end

local function milliseconds(entry) return tonumber(entry:match('%d+')) end

-- Gives { id, size, format, json }. Of an entry that is too large, only the ends leave the server.
local function body(entry, flat)
  flat = flat or (redis.call('XRANGE', K.requests, entry, entry)[1] or {})[2]
  if not flat then return { entry, -1, '', false } end
  local fields = as_table(flat)
  local json, size = fields.json or false, #(fields.json or '')
  if size > limits.message_bytes then json = json:sub(1, 4096) .. json:sub(-4096) end
  answer_bytes = answer_bytes + #(json or '')
  return { entry, size, (fields.v or '1'):sub(1, 8), json }
end

local function enqueue(entry, job)
  local urgent = job.quick or job.cancelled or job.refusal
  redis.call('ZADD', K.waiting, urgent and AT_ONCE or 0 - job.priority, sortable(entry))
  redis.call('HINCRBY', K.meta, 'waiting_bytes', job.bytes)
  if job.deadline then redis.call('ZADD', K.deadlines, job.deadline, entry) end
  work_added = true
end

local function dequeue(entry, job)
  if redis.call('ZREM', K.waiting, sortable(entry)) == 0 then return end
  if job.deadline then redis.call('ZREM', K.deadlines, entry) end
  redis.call('HINCRBY', K.meta, 'waiting_bytes', 0 - job.bytes)
end

-- A deleted entry cannot be pending, so nothing else would show that its worker has died.
local function watch_orphan(entry) redis.call('ZADD', K.orphans, 'NX', now + ORPHAN_MS, entry) end

local function claim(entry)
  if #redis.call('XCLAIM', K.requests, group, me, 0, entry, 'FORCE', 'JUSTID') == 0 then
    watch_orphan(entry)
  end
end

local function release(entry, job)
  redis.call('XACK', K.requests, group, entry)
  redis.call('HDEL', K.job .. entry, 'holder', 'progressed')
  enqueue(entry, job)
end

-- Its worker died. One that got further before that is less likely to be the cause.
local function strike(entry, job)
  local strikes = redis.call('HINCRBYFLOAT', K.job .. entry, 'strikes', job.progressed and 0.25 or 1)
  if tonumber(strikes) >= limits.deliveries and not job.refusal then
    job.refusal = 'dead'
    redis.call('HSET', K.job .. entry, 'refusal', job.refusal)
    redis.call('XADD', K.dead, 'MAXLEN', 1000, '*',
      'id', job.id, 'json', body(entry)[4] or '', 'v', call.format, 'channel', job.channel or '')
  end
  release(entry, job)
end

local function remove(entry, job)
  redis.call('XDEL', K.requests, entry)
  redis.call('DEL', K.job .. entry, K.journal .. entry)
  if job.reply then
    redis.call('HDEL', K.active, job.reply)
    redis.call('SREM', K.named .. job.id, entry)
  end
end

local function is_subscribed(worker)
  return redis.call('PUBSUB', 'NUMSUB', K.worker .. worker)[2] > 0
end

-- The live workers that this one has yet to vet (admission.py), unless it is live itself.
local function unvetted(vetting)
  local live, peers = as_table(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf', 'WITHSCORES')), {}
  if live[me] then return peers end
  for worker, lease in pairs(live) do
    if vetting.dead[worker] == lease then
      redis.call('ZADD', K.leases, 0, worker) -- if it does wake, it has to join anew
    elseif not vetting.fitting[worker] then
      local description = redis.call('HGET', K.workers, worker) or '{}'
      local is_taking = (redis.call('HGET', K.worker .. worker, 'fingerprint') or '') ~= ''
      table.insert(peers, { worker, lease, description, is_taking, is_subscribed(worker) })
    end
  end
  return peers
end

-- Returns what stands in this worker's way, if anything does.
local function join(beat)
  local meta = redis.call('HMGET', K.meta, 'model', 'format')
  if meta[2] and tonumber(meta[2]) > call.format then return { 'format', meta[2] } end
  if not beat then return end
  local peers = unvetted(beat.vetting)
  if #peers > 0 then return { 'peers', peers } end
  if meta[1] and meta[1] ~= beat.model then
    local unseen = redis.call('XRANGE', K.requests, '(' .. beat.vetting.spent_until, '+', 'COUNT', 1)
    if #unseen > 0 then return { 'backlog', meta[1] } end
  end
  redis.call('HSET', K.meta, 'model', beat.model, 'format', call.format)
  if redis.call('ZADD', K.leases, now + limits.lease, me) == 1 and call.taking then signal('joined') end
  redis.call('HSET', K.workers, me, beat.description)
  redis.call('HSET', K.model, 'description', beat.description)
  redis.call('HSET', K.worker .. me, 'fingerprint', call.taking and call.fingerprint or '')
end

local others -- the fingerprints, besides this one's, of the live workers that take requests
local function other_fingerprints()
  if others then return others end
  others = {}
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf')) do
    local found = redis.call('HGET', K.worker .. worker, 'fingerprint')
    if found and found ~= '' and found ~= call.fingerprint then others[found] = true end
  end
  return others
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

-- Whether everyone who hears the channel's markers is known not to serve it.
local function is_vacant(key)
  if not is_subscribed(me) then return false end
  local unknown = redis.call('PUBSUB', 'NUMSUB', key)[2] - 1
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf')) do
    local is_idle = worker ~= me and redis.call('HGET', K.worker .. worker, 'idle_on') == key
    if is_idle and is_subscribed(worker) then unknown = unknown - 1 end
  end
  return unknown == 0
end

-- Chooses who should serve the channel, and returns whether that is another worker. The change
-- itself is made on the channel (subscriber.py), so a wrong choice doubles no reply.
local function elect(beat)
  local key = K.channel .. beat.channel
  local holder = redis.call('GET', key)
  redis.call('HSET', K.worker .. me, 'idle_on', (beat.serving or holder == me) and '' or key)
  if not beat.candidate then
    if holder == me then
      redis.call('DEL', key)
      signal('channel')
    end
    return false
  end
  -- A killed process loses its subscription long before its lease. In a Cluster, this node may
  -- see nobody's subscription, and then only the lease tells.
  if holder and holder ~= me and (is_subscribed(holder) or not is_subscribed(me)) then return true end
  redis.call('SET', key, me, 'PX', limits.lease)
  if not beat.serving then
    redis.call('HSET', K.worker .. me, 'idle_on', '')
    redis.call('PUBLISH', K.worker .. me, is_vacant(key) and 'vacant' or 'elected')
  end
  return false
end

local function failure_of(result) return type(result) == 'table' and result.err end

-- An event's id follows from its number, so a reader's place outlives even a loss of data.
-- Returns why Redis refused it, if it did.
local function store(w, job, number, event, is_final)
  -- An error may end a reply short of the chunks that a reader has had.
  local place = is_final and math.max(number, tonumber(job.published or 0)) or number
  local entry = { '1-' .. place, 'json', event, 'v', call.format }
  if number == 0 and job.digest then
    entry = { '1-' .. place, 'json', event, 'v', call.format, 'digest', job.digest, 'entry', job.origin }
  end
  if is_final and number == 0 and #event < 4096 then
    -- A stream sets 4 KB aside for entries to come, and a copy of it does not. An ACL may lack COPY.
    redis.call('XADD', K.draft, unpack(entry))
    local is_copied = redis.pcall('COPY', K.draft, job.reply) == 1
    redis.call('DEL', K.draft)
    if is_copied then return end
  end
  local problem = failure_of(redis.pcall('XADD', job.reply, unpack(entry)))
  if not (problem and w.insists) then return problem end
  redis.call('DEL', job.reply)
  redis.call('XADD', job.reply, unpack(entry))
end

local function write(w)
  local first = next_part
  next_part = first + w.events + (w.journal and 1 or 0)
  local job, key = job_of(w.entry), K.job .. w.entry
  if job.holder ~= w.holder then
    local traceless = not job.reply and redis.call('EXISTS', w.reply) == 0
    return table.insert(traceless and missing or lost, w.holder)
  end
  local stored = tonumber(job.events)
  local journaled = w.journal_before == 0
    or redis.call('STRLEN', K.journal .. w.entry) >= w.journal_before
  if stored < w.events_before or not journaled then
    -- The server lost its last writes: go on from what it does have.
    redis.call('HSET', key, 'published', w.events_before)
    release(w.entry, job)
    return table.insert(lost, w.holder)
  end

  local problem
  if w.journal and w.journal_before == 0 then -- which replaces one that was of no use
    redis.call('SET', K.journal .. w.entry, ARGV[next_part - 1])
  elseif w.journal then
    problem = failure_of(redis.pcall('SETRANGE', K.journal .. w.entry, w.journal_before, ARGV[next_part - 1]))
  end
  if problem then return table.insert(refused, { w.holder, problem }) end

  local final, events = w.outcome == 'finished', w.events_before + w.events
  -- Chunks that were stored by a call whose answer was lost are not undone by a later failure.
  local ahead = w.insists and math.max(0, stored - w.events_before) or 0
  first, events = first - ahead, events + ahead
  for number = stored, events - 1 do
    local event = ARGV[first + number - w.events_before]
    if not (final and job.channel) then
      problem = store(w, job, number, event, final and number == events - 1)
      if problem then return table.insert(refused, { w.holder, problem }) end
    end
    local unheard = number >= tonumber(job.published or 0) or (final and number == events - 1)
    -- One client's forbidden `reply_to` must not stop the replies to others.
    if job.channel and unheard then redis.pcall('PUBLISH', job.channel, event) end
  end
  redis.call('EXPIRE', job.reply, (final and job.channel) and 0 or limits.reply_ttl)
  if final then
    redis.call('XACK', K.requests, group, w.entry)
    return remove(w.entry, job)
  end

  if events > stored then
    redis.call('HSET', key, 'events', events, 'fingerprint', job.fingerprint or call.fingerprint)
  end
  if w.journal and not job.progressed then
    job.progressed = 1
    redis.call('HSET', key, 'progressed', 1)
  end
  if w.outcome == 'returned' then return release(w.entry, job) end
  if w.outcome == 'crashed' then return strike(w.entry, job) end
  claim(w.entry)
  if job.cancelled then table.insert(cancelled, w.holder) end
end

local function add(addition, data)
  local entry = redis.call('XADD', K.requests, '*', 'json', data, 'v', call.format)
  for _, field in ipairs({ 'channel', 'origin', 'published', 'fingerprint' }) do
    if addition[field] then redis.call('HSET', K.job .. entry, field, addition[field]) end
  end
end

-- Whether an earlier request may be with a worker that has read it but not filed it yet.
local oldest_unfiled -- it is looked for once in a call, and is false if there is none
local function may_have_overtaken(entry)
  if oldest_unfiled == nil then
    local in_this_call = {}
    for _, arrival in ipairs(call.arrivals) do in_this_call[arrival.entry] = true end
    oldest_unfiled = false
    for _, pending in ipairs(redis.call('XPENDING', K.requests, group, '-', '+', 20000)) do
      if not (in_this_call[pending[1]] or redis.call('HGET', K.job .. pending[1], 'holder')) then
        oldest_unfiled = sortable(pending[1])
        break
      end
    end
    -- After a loss of data, workers add their requests again.
    local lost_at = tonumber(redis.call('HGET', K.meta, 'lost_at') or 0)
    if now < lost_at + NOTICE_MS then oldest_unfiled = '' end
  end
  return oldest_unfiled and oldest_unfiled < sortable(entry)
end

-- Leaves no trace of an id. A worker that runs it finds it missing at its next call, and stops.
local function erase(id, entry)
  local reply = K.reply .. id
  local target = redis.call('HGET', K.active, reply)
  local job = target and job_of(target) or {}
  local first = not target and redis.pcall('XRANGE', reply, '-', '+', 'COUNT', 1)[1]
  local origin = job.origin or (first and as_table(first[2]).entry)
  if origin and sortable(origin) > sortable(entry) then return end -- the id is in use again
  redis.call('DEL', reply)
  if not job.reply then return end
  dequeue(target, job)
  redis.call('XACK', K.requests, group, target)
  remove(target, job)
  if job.holder then signal('cancel') end
end

local function cancel(id, entry)
  local flat = (redis.call('XRANGE', K.requests, entry, entry)[1] or {})[2]
  local erases = as_table(flat or {}).forget
  if may_have_overtaken(entry) then
    redis.call('SET', K.cancel .. id, sortable(entry) .. (erases and ERASED or ''), 'PX', NOTICE_MS)
  end
  if erases then return erase(id, entry) end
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
  if waiting < 0 then return false end
  if waiting >= limits.waiting then return true end
  local excess = (redis.call('HGET', K.meta, 'waiting_bytes') or 0) + bytes - limits.waiting_bytes
  if excess <= 0 then return false end
  -- Those that this call has room for will not wait.
  local seated = redis.call('ZRANGEBYSCORE', K.waiting, '(-inf', '+inf', 'LIMIT', 0, call.room)
  for _, member in ipairs(seated) do
    excess = excess - (redis.call('HGET', K.job .. entry_of(member), 'bytes') or 0)
  end
  return excess > 0
end

-- An id runs once at a time. But if the entry that runs under it has been deleted, this one takes
-- its place, and goes on from any chunks. Returns whether it has.
local function succeed(entry, job, reply)
  local earlier = redis.call('HGET', K.active, reply)
  if #redis.call('XRANGE', K.requests, earlier, earlier) > 0 then return false end
  local old = job_of(earlier)
  if tonumber(old.events or 0) + tonumber(old.published or 0) > 0 then
    if old.digest and old.digest ~= job.digest then return false end
    for _, field in ipairs({ 'origin', 'call', 'events', 'published', 'fingerprint' }) do
      job[field] = old[field]
    end
    redis.call('SET', K.journal .. entry, redis.call('GET', K.journal .. earlier) or '')
  end
  if old.reply then dequeue(earlier, old) end
  redis.call('XACK', K.requests, group, earlier)
  remove(earlier, old)
  redis.call('HSET', K.active, reply, entry)
  return true
end

local function file(arrival)
  local entry = arrival.entry
  local job = job_of(entry)
  -- A group that was made anew reads what has been filed already.
  if job.holder or redis.call('XACK', K.requests, group, entry) == 0 or job.reply then return end
  if arrival.cancels then
    cancel(arrival.id, entry)
    return remove(entry, job)
  end

  job.origin = job.origin or entry
  job.id = arrival.id or job.origin
  local reply = job.channel and K.relayed .. job.origin or K.reply .. job.id
  local notice = redis.call('GET', K.cancel .. job.id) or ''
  job.cancelled = notice > sortable(job.origin) and 1 or nil
  if job.cancelled and notice:sub(-1) == ERASED then return remove(entry, job) end
  job.digest = arrival.digest
  job.deadline = arrival.timeout and milliseconds(job.origin) + arrival.timeout
  local is_new
  if redis.call('HSETNX', K.active, reply, entry) == 0 then
    is_new = succeed(entry, job, reply)
  else
    is_new = redis.call('EXISTS', reply) == 0
    if not is_new then redis.call('HDEL', K.active, reply) end
  end
  if not is_new then return remove(entry, job) end -- this id has run, or is running
  job.reply, job.priority, job.bytes = reply, arrival.priority, arrival.bytes
  job.quick = arrival.quick and 1
  job.refusal = not job.quick and is_full(job.bytes) and 'overloaded' or nil
  if job.quick or job.refusal then job.bytes = 0 end -- answered at once, it crowds nobody out

  local fields = {}
  for field, value in pairs(job) do
    table.insert(fields, field)
    table.insert(fields, value)
  end
  redis.call('HSET', K.job .. entry, unpack(fields))
  redis.call('SADD', K.named .. job.id, entry)
  enqueue(entry, job)
end

local function read_again(entry)
  if answer_bytes < limits.batch_bytes then table.insert(unfiled, body(entry)) end
end

-- What was handed to this worker in an answer that never reached it.
local function recover()
  for _, pending in ipairs(redis.call('XPENDING', K.requests, group, '-', '+', 20000, me)) do
    local entry, job = pending[1], job_of(pending[1])
    if not job.holder then
      read_again(entry)
    elseif tonumber(job.call) > call.last_answered then
      release(entry, job)
    end
  end
end

-- What workers have held in silence for longer than their lease.
local function reclaim()
  local idle = redis.call('XPENDING', K.requests, group, 'IDLE', limits.lease, '-', '+', 1000)
  for _, pending in ipairs(idle) do
    local entry, job = pending[1], job_of(pending[1])
    if not job.holder then
      read_again(entry)
    elseif pending[3] >= tonumber(job.lease) then
      strike(entry, job)
    end
  end
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, '-inf', '(' .. now)) do
    forget(worker)
  end
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', K.orphans, '-inf', now, 'LIMIT', 0, 1000)) do
    redis.call('ZREM', K.orphans, entry)
    local job = job_of(entry)
    if job.holder and redis.call('HGET', K.workers, job.holder:match('(.*)/.*/')) then
      watch_orphan(entry)
    elseif job.holder then
      release(entry, job)
    end
  end
end

local function take(entry, job, alone)
  dequeue(entry, job)
  claim(entry)

  local chunks, journal = {}, ''
  if job.call then -- it has been taken before
    journal = redis.call('GET', K.journal .. entry) or ''
    for i, event in ipairs(redis.pcall('XRANGE', job.reply, '-', '+')) do chunks[i] = event[2][2] end
    if #chunks ~= tonumber(job.events) then -- trimmed or expired: the journal writes it again
      job.published = tostring(math.max(job.events, job.published or 0))
      redis.call('HSET', K.job .. entry, 'published', job.published)
      redis.call('DEL', job.reply)
      chunks = {}
    end
  end
  job.holder = me .. '/' .. call.number .. '/' .. entry
  redis.call('HSET', K.job .. entry,
    'holder', job.holder, 'call', call.number, 'lease', limits.lease, 'events', #chunks)
  job.alone, job.age = alone, now - milliseconds(job.origin)
  answer_bytes = answer_bytes + #journal
  table.insert(taken, { cjson.encode(job), body(entry), journal, chunks })
end

-- Returns true if it stopped only to keep the answer short.
local function take_all()
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', K.deadlines, '-inf', now, 'LIMIT', 0, 256)) do
    redis.call('ZADD', K.waiting, 'XX', AT_ONCE, sortable(entry))
    redis.call('ZREM', K.deadlines, entry)
  end
  local seated, passed = 0, 0
  while #taken < limits.batch and answer_bytes < limits.batch_bytes do
    local member, rank = unpack(redis.call('ZRANGE', K.waiting, passed, passed, 'WITHSCORES'))
    if not member then return false end
    local entry = entry_of(member)
    local job = job_of(entry)
    if not job.reply then -- someone deleted its record
      redis.call('ZREM', K.waiting, member)
    elseif call.purge and milliseconds(entry) > call.purge.before then
      passed = passed + 1
    elseif call.purge or rank == AT_ONCE then
      take(entry, job, false)
    elseif job.fingerprint and other_fingerprints()[job.fingerprint] then
      passed = passed + 1 -- a reader has part of it, and the model that wrote that is still up
    else
      seated = seated + 1
      local bar = call.bars[seated - call.room]
      if seated > call.room and not (bar and tonumber(job.priority) > bar) then return false end
      -- Alone, it cannot take others along if it is what kills workers.
      local alone = tonumber(job.strikes or 0) >= SUSPECT
      if alone and not (call.idle and seated == 1) then return false end
      take(entry, job, alone)
      if alone then return false end
    end
  end
  return true
end

-- Their workers find out at their next call, and stop.
local function seize_running()
  for _, entry in pairs(as_table(redis.call('HGETALL', K.active))) do
    if redis.call('HGET', K.job .. entry, 'holder') then
      redis.call('HSET', K.job .. entry, 'cancelled', 1)
      release(entry, job_of(entry))
    end
  end
  signal('cancel')
end

-- What others have read but not filed. A purge cannot wait for their leases to end.
local function read_unfiled()
  for _, pending in ipairs(redis.call('XPENDING', K.requests, group, '-', '+', 20000)) do
    if not redis.call('HGET', K.job .. pending[1], 'holder') then read_again(pending[1]) end
  end
end

-- One at a time, since nothing tells an entry's size before it is read.
local function read_new()
  while #unfiled < limits.batch and answer_bytes < limits.batch_bytes do
    local found = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', 1, 'STREAMS', K.requests, '>')
    if not found then return end
    table.insert(unfiled, body(unpack(found[1][2][1])))
  end
end

-- A first write that needs no memory lets the rest run on a full server, which it then relieves.
redis.call('HDEL', K.meta, '')

-- Calls are numbered. That exposes one that arrives late, and a server that has lost data.
local log = as_table(redis.call('HGETALL', K.worker .. me))
local latest, forgot_at = tonumber(log.call or 0), tonumber(log.forgot_at or 0)
if latest >= call.number then return redis.error_reply('TRYAGAIN a later call came first') end
if latest < call.last_answered then
  forgot_at = call.number
  redis.call('HSET', K.meta, 'lost_at', now)
end

if redis.pcall('XPENDING', K.requests, group, '-', '+', 1).err then
  redis.call('XGROUP', 'CREATE', K.requests, group, 0, 'MKSTREAM')
  for _, entry in pairs(as_table(redis.call('HGETALL', K.active))) do -- the stream was deleted
    if redis.call('HGET', K.job .. entry, 'holder') then watch_orphan(entry) end
  end
end
local beat, standing_by, rivalled, more = call.beat, false, false, false
local obstacle = (beat or call.purge) and join(beat)
if obstacle then return obstacle end
if beat then standing_by, rivalled = elect(beat), next(other_fingerprints()) ~= nil end

for _, w in ipairs(call.writes) do write(w) end
local added = tonumber(log.added or 0)
for i, addition in ipairs(call.additions) do
  if addition.number > added then
    add(addition, ARGV[next_part + i - 1])
    added = addition.number
  end
end
redis.call('HSET', K.worker .. me, 'call', call.number, 'added', added, 'forgot_at', forgot_at)
redis.call('EXPIRE', K.worker .. me, 86400)
for _, arrival in ipairs(call.arrivals) do file(arrival) end
if beat then recover() end
if beat and beat.reclaim then reclaim() end
if call.purge and call.purge.running then seize_running() end
if call.taking then
  more = take_all()
  if call.purge then read_unfiled() end
  read_new()
elseif call.purge or (beat and beat.leaving) then
  forget(me)
end

local waiting = redis.call('ZCARD', K.waiting)
if work_added and waiting > 0 then signal('work') end
if beat and waiting == 0 then redis.call('HSET', K.meta, 'waiting_bytes', 0) end
local due = redis.call('ZRANGE', K.deadlines, 0, 0, 'WITHSCORES')[2]
local call_again = (more and 0) or (due and math.max(0, due - now)) or -1
local forgot = forgot_at > call.last_answered
local state = { forgot, standing_by, rivalled, waiting, call_again }
return { false, state, refused, lost, missing, cancelled, unfiled, taken }
