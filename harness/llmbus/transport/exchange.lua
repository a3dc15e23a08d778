-- The durable queue's logic. One call of this script is a worker's whole exchange with the queue:
-- it renews its leases, stores its progress and takes new requests, in one atomic round trip.
-- queue.py and purging.py make the calls, exchange.py documents their fields, and redis/keys.py
-- documents the keys. The script's main part is at the bottom, and is the place to begin reading.
--
-- A request goes through these states:
--
--   1. Submitted. A client has added it to the requests stream. `entry` is always its id there.
--   2. Unregistered. Some worker has read the entry and is parsing it, since this script never
--      parses a request. The entry is in the consumer group's pending list.
--   3. Waiting. In its next call, that worker has registered the request's id, priority and size.
--      The entry has left the pending list, and waits in the sorted set K.waiting.
--   4. Held. A worker with a free slot has taken it, which makes it pending again. So the pending
--      list has only work in progress, and an entry's idle time there is the age of its lease.
--   5. Finished. Its final event is stored, and only the reply stream is left of it.
--
-- From state 3 on, a request has a hash, which is called its `job` here:
--
--   id, reply        The id that its client knows it by, and the key of its reply stream.
--   origin           Its first entry. It has another if it was added again after a loss of data.
--   digest           A hash of its body, which tells a repeat from another use of the same id.
--   channel          The channel that it is answered on, if it came by pub/sub.
--   priority, bytes  Its place in the order, and what it counts for in --max-waiting-bytes.
--   deadline         When it times out, in the server's milliseconds.
--   quick            It is answered so fast that it needs no slot.
--   cancelled        A cancel has named it.
--   refusal          It is to be answered with an error: 'overloaded' or 'dead'.
--   holder           WORKER/CALL/ENTRY, while it is held. Only a write with this token is stored.
--   call, lease      The number of the call that last took it, and that worker's lease in ms.
--   events           The number of events that are stored in its reply stream.
--   published        The number of chunks that a reader has had, if Redis has since lost them.
--   fingerprint      The fingerprint of the worker that wrote its first chunks.
--   progressed       Its present holder has added to its journal.
--   prefixes         The hashes of its beginnings (prefixes.py), if the queue has several workers.
--   reserved_for     The worker that has its prefix cached, which others leave it to for a moment.
--   strikes          How many workers have died while they held it (see `strike`).
--
-- Every part of a call is safe to repeat, so a worker that got no result just sends it all again.
-- ARGV[1] is the call and ARGV[2] has the names of the keys, both as JSON. The other arguments are
-- each write's events and journal bytes, and then the bodies of the requests to add.

local call, K = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local me, group, limits = call.worker, call.group, call.limits
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local AT_ONCE = '-inf' -- the score in K.waiting of a request that is answered without a slot
local ALONE_STRIKES = 2 -- a request with this many strikes gets a worker to itself
-- how long a client has to send a deleted request again, if its worker died
local ORPHAN_MS = 300000
-- A cancel that may have overtaken its request leaves a notice, which lasts this long.
local NOTICE_MS = 600000 + 2 * limits.lease
-- A generation of the prefix index takes this many requests, and lasts this long after its last.
local REQUESTS_KEPT, PREFIX_SECONDS = 10000, 3600
local FIELDS_AT_ONCE = 2000 -- Lua can pass only some thousands of arguments
local MOST_HOLDERS = 4 -- a prefix that more workers have is common, and any worker may serve it
local COMMON = '*'
local ERASED = '!' -- a notice ends in this if the request is to leave no reply either
-- These lists are returned to the worker. ExchangeResult in exchange.py describes them.
local refused, lost, missing, cancelled, unregistered, taken = {}, {}, {}, {}, {}, {}
-- `next_part` is the index of the first argument in ARGV that no write has used yet.
local result_bytes, work_added, next_part = 0, false, 3

-- Wakes the other workers, which block on the signals stream.
local function signal(kind)
  redis.call('XADD', K.signals, 'MAXLEN', '~', 100, '*', 'kind', kind)
end

-- Turns Redis's flat list of names and values into a table.
local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function job_of(entry) return as_table(redis.call('HGETALL', K.job .. entry)) end

-- Pads an entry's id with zeros, so that ids compare as strings in their order of age. K.waiting
-- holds them in this form, and so requests of equal priority are taken oldest first.
local function sortable(entry)
  local ms, seq = entry:match('(%d+)-(%d+)')
  return string.rep('0', 20 - #ms) .. ms .. string.rep('0', 20 - #seq) .. seq
end

-- Undoes `sortable`.
local function entry_of(member)
  return member:sub(1, 20):match('0*(%d+)') .. '-' .. member:sub(21):match('0*(%d+)')
end

-- Returns the server's time at which an entry was added, which is the first half of its id.
local function milliseconds(entry) return tonumber(entry:match('%d+')) end

-- Returns { id, size, format, json } for an entry, with a size of -1 if it has been deleted. `flat`
-- is its fields, if the caller has them. Of a body that is too large only the first and last 4 KB
-- leave the server, since the request's id may be there.
local function read_body(entry, flat)
  flat = flat or (redis.call('XRANGE', K.requests, entry, entry)[1] or {})[2]
  if not flat then return { entry, -1, '', false } end
  local fields = as_table(flat)
  local json, size = fields.json or false, #(fields.json or '')
  if size > limits.message_bytes then json = json:sub(1, 4096) .. json:sub(-4096) end
  result_bytes = result_bytes + #(json or '')
  return { entry, size, (fields.v or '1'):sub(1, 8), json }
end

-- Makes a request wait. The lowest score is taken first, so the score is minus the priority.
-- All workers are woken for it, unless it `is_announced` to one already.
local function enqueue(entry, job, is_announced)
  local urgent = job.quick or job.cancelled or job.refusal
  redis.call('ZADD', K.waiting, urgent and AT_ONCE or 0 - job.priority, sortable(entry))
  redis.call('HINCRBY', K.meta, 'waiting_bytes', job.bytes)
  if job.deadline then redis.call('ZADD', K.deadlines, job.deadline, entry) end
  work_added = work_added or not is_announced
end

-- Takes a request out of the waiting set, if it is there.
local function dequeue(entry, job)
  if redis.call('ZREM', K.waiting, sortable(entry)) == 0 then return end
  if job.deadline then redis.call('ZREM', K.deadlines, entry) end
  if job.reserved_for then
    redis.call('ZREM', K.reserved, entry)
    redis.call('HDEL', K.job .. entry, 'reserved_for')
  end
  redis.call('HINCRBY', K.meta, 'waiting_bytes', 0 - job.bytes)
end

-- An orphan is a held request whose entry someone has deleted from the stream. It cannot be in the
-- pending list, so `reclaim` needs this set to notice that its worker has died.
local function watch_orphan(entry) redis.call('ZADD', K.orphans, 'NX', now + ORPHAN_MS, entry) end

-- Makes an entry pending for this worker, and resets its idle time. That begins or renews its
-- lease.
local function claim(entry)
  if #redis.call('XCLAIM', K.requests, group, me, 0, entry, 'FORCE', 'JUSTID') == 0 then
    watch_orphan(entry)
  end
end

-- Takes a request from its holder, and makes it wait again.
local function release(entry, job)
  redis.call('XACK', K.requests, group, entry)
  redis.call('HDEL', K.job .. entry, 'holder', 'progressed')
  enqueue(entry, job)
end

-- Releases a request whose worker has died, and counts a strike against it. A request that made
-- progress first is less likely to be the cause, and gets a quarter of a strike. At
-- --max-deliveries strikes it is copied to the dead-letter stream, and its next holder only sends
-- an error.
local function strike(entry, job)
  local strikes = redis.call('HINCRBYFLOAT', K.job .. entry, 'strikes', job.progressed and 0.25 or 1)
  if tonumber(strikes) >= limits.deliveries and not job.refusal then
    job.refusal = 'dead'
    redis.call('HSET', K.job .. entry, 'refusal', job.refusal)
    redis.call('XADD', K.dead, 'MAXLEN', 1000, '*',
      'id', job.id, 'json', read_body(entry)[4] or '',
      'v', call.format, 'channel', job.channel or '')
  end
  release(entry, job)
end

-- Deletes all that the queue has of a request, except its reply.
local function remove(entry, job)
  redis.call('XDEL', K.requests, entry)
  redis.call('DEL', K.job .. entry, K.journal .. entry)
  if job.reply then
    redis.call('HDEL', K.active, job.reply)
    redis.call('SREM', K.named .. job.id, entry)
  end
end

-- Every worker subscribes to a channel of its own, which Redis drops as soon as the process dies.
local function is_subscribed(worker)
  return redis.call('PUBSUB', 'NUMSUB', K.worker .. worker)[2] > 0
end

-- Returns the live workers that this worker has not yet checked itself against (admission.py). A
-- worker whose own lease is live has been admitted already, and has none to check.
local function unchecked_peers(report)
  local live, peers = as_table(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf', 'WITHSCORES')), {}
  if live[me] then return peers end
  for worker, lease in pairs(live) do
    if report.dead[worker] == lease then
      redis.call('ZADD', K.leases, 0, worker) -- if that worker does wake, it has to join anew
    elseif not report.compatible[worker] then
      local description = redis.call('HGET', K.workers, worker) or '{}'
      local is_taking = (redis.call('HGET', K.worker .. worker, 'fingerprint') or '') ~= ''
      table.insert(peers, { worker, lease, description, is_taking, is_subscribed(worker) })
    end
  end
  return peers
end

-- Admits this worker or renews its lease. If it cannot join, returns the obstacle instead: data of
-- a later format, peers that it has not checked, or another model that `llmbus up` would load or
-- that entries were sent for. A purge has no heartbeat, and is only checked for the format.
local function join(heartbeat)
  local meta = redis.call('HMGET', K.meta, 'model', 'format')
  if meta[2] and tonumber(meta[2]) > call.format then return { 'format', meta[2] } end
  if not heartbeat then return end
  local peers = unchecked_peers(heartbeat.report)
  if #peers > 0 then return { 'peers', peers } end
  if meta[1] and meta[1] ~= heartbeat.model then
    local notice = redis.call('HGET', K.model, 'on_demand')
    if notice and cjson.decode(notice)['until'] > now then return { 'on_demand', meta[1] } end
    local after = '(' .. heartbeat.report.spent_until
    local unseen = redis.call('XRANGE', K.requests, after, '+', 'COUNT', 1)
    if #unseen > 0 then return { 'backlog', meta[1] } end
  end
  redis.call('HSET', K.meta, 'model', heartbeat.model, 'format', call.format)
  if redis.call('ZADD', K.leases, now + limits.lease, me) == 1 and call.taking then signal('joined') end
  redis.call('HSET', K.workers, me, heartbeat.description)
  redis.call('HSET', K.model, 'description', heartbeat.description)
  redis.call('HSET', K.worker .. me, 'fingerprint', call.taking and call.fingerprint or '')
end

local others
-- Returns the set of the fingerprints of the live workers that take requests, without this worker's
-- own. It is computed once in a call, and kept in `others`.
local function other_fingerprints()
  if others then return others end
  others = {}
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf')) do
    local found = redis.call('HGET', K.worker .. worker, 'fingerprint')
    if found and found ~= '' and found ~= call.fingerprint then others[found] = true end
  end
  return others
end

-- Removes a worker that has left or whose lease has lapsed.
local function remove_worker(worker)
  -- Deleting a consumer would drop its pending entries, so it stays until they are reclaimed.
  if #redis.call('XPENDING', K.requests, group, '-', '+', 1, worker) > 0 then
    redis.call('ZADD', K.leases, 0, worker)
    return
  end
  redis.call('XGROUP', 'DELCONSUMER', K.requests, group, worker)
  redis.call('ZREM', K.leases, worker)
  redis.call('HDEL', K.workers, worker)
end

-- Returns whether it is certain that no worker serves the pub/sub channel: every other subscriber
-- of its marker channel must be a live worker that has reported itself idle on it.
local function is_vacant(key)
  if not is_subscribed(me) then return false end
  local unknown = redis.call('PUBSUB', 'NUMSUB', key)[2] - 1
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf')) do
    local is_idle = worker ~= me and redis.call('HGET', K.worker .. worker, 'idle_on') == key
    if is_idle and is_subscribed(worker) then unknown = unknown - 1 end
  end
  return unknown == 0
end

-- Elects the worker that serves the pub/sub channel, and returns whether that is another worker.
-- The handover itself takes place on the marker channel (subscriber.py), so even a wrong choice
-- here cannot get a message answered twice.
local function elect(heartbeat)
  local key = K.channel .. heartbeat.channel
  local holder = redis.call('GET', key)
  redis.call('HSET', K.worker .. me, 'idle_on', (heartbeat.serving or holder == me) and '' or key)
  if not heartbeat.candidate then
    if holder == me then
      redis.call('DEL', key)
      signal('channel')
    end
    return false
  end
  -- The holder stays while it is subscribed, since a killed process loses its subscription long
  -- before its lease. In a Cluster this node may see no subscription at all, not even this worker's
  -- own, and then the holder stays until its lease lapses.
  if holder and holder ~= me and (is_subscribed(holder) or not is_subscribed(me)) then return true end
  redis.call('SET', key, me, 'PX', limits.lease)
  if not heartbeat.serving then
    redis.call('HSET', K.worker .. me, 'idle_on', '')
    redis.call('PUBLISH', K.worker .. me, is_vacant(key) and 'vacant' or 'elected')
  end
  return false
end

-- The prefix index says which workers have answered a request that began with a prefix. It has two
-- generations, and the older is deleted when the newer is full, which bounds its memory. Returns
-- the keys of the newer and the older, for an index that has been given `count` requests in all.
local function prefix_keys(count)
  local newer = math.floor(count / REQUESTS_KEPT) % 2
  return K.prefixes .. newer, K.prefixes .. (1 - newer)
end

local states, leases = {}, nil
-- Returns { running, free } for a worker that is live and takes requests, or else false.
local function load_of(worker)
  if states[worker] == nil then
    local state = redis.call('HMGET', K.worker .. worker, 'fingerprint', 'running', 'free')
    leases = leases or as_table(redis.call('ZRANGEBYSCORE', K.leases, now, '+inf', 'WITHSCORES'))
    states[worker] = leases[worker] ~= nil and state[1] ~= '' and state[2]
      and { running = tonumber(state[2]), free = tonumber(state[3]) }
    if worker == me then
      states[me] = call.taking and { running = call.running, free = call.free_slots }
    end
  end
  return states[worker]
end

-- Looks up the hashes in some texts. Returns those hashes, and the holders of each that `key` has.
-- A call looks all of its hashes up together, since each command costs far more than a field.
local function look_up(key, texts)
  local hashes, holders = {}, {}
  for hash in table.concat(texts, ' '):gmatch('%S+') do hashes[#hashes + 1] = hash end
  for first = 1, #hashes, FIELDS_AT_ONCE do
    local last = math.min(#hashes, first + FIELDS_AT_ONCE - 1)
    for i, found in ipairs(redis.call('HMGET', key, unpack(hashes, first, last))) do
      holders[hashes[first + i - 1]] = found or nil
    end
  end
  return hashes, holders
end

local cached = {} -- the prefixes of the requests that this call has finished
-- Adds this worker to the holders of those.
local function note_prefixes()
  local count = redis.call('HINCRBY', K.meta, 'answered', #cached)
  local key = prefix_keys(count)
  if count % REQUESTS_KEPT < #cached then redis.call('DEL', key) end
  local hashes, known = look_up(key, cached)
  local fields = {}
  for i, hash in ipairs(hashes) do
    local holders, count = me, 1
    for worker in (known[hash] or ''):gmatch('%S+') do
      if worker ~= me and load_of(worker) then holders, count = holders .. ' ' .. worker, count + 1 end
    end
    fields[#fields + 1] = hash
    fields[#fields + 1] = (known[hash] == COMMON or count > MOST_HOLDERS) and COMMON or holders
    if i == #hashes or #fields == FIELDS_AT_ONCE then
      redis.call('HSET', key, unpack(fields))
      fields = {}
    end
  end
  redis.call('EXPIRE', key, PREFIX_SECONDS)
end

local recent, earlier -- the holders of the prefixes in this call's registrations, in each generation
-- Returns the least busy live worker among those that hold the longest of these prefixes, if any.
local function best_holder(prefixes)
  if not recent then
    local texts, newer, older = {}, prefix_keys(redis.call('HGET', K.meta, 'answered') or 0)
    for _, registration in ipairs(call.registrations) do texts[#texts + 1] = registration.prefixes end
    recent, earlier = select(2, look_up(newer, texts)), select(2, look_up(older, texts))
  end
  for hash in prefixes:gmatch('%S+') do
    local holders, best = recent[hash] or earlier[hash], nil
    if holders == COMMON then return nil end
    for worker in (holders or ''):gmatch('%S+') do
      local load = load_of(worker)
      if load and not (best and load_of(best).running <= load.running) then best = worker end
    end
    if best then return best end
  end
end

-- Reserves a new request for the worker that has its prefix. Returns true if that worker has room,
-- and has been woken for it. A holder that is far busier than this worker is passed over, so that a
-- prefix which many requests share spreads to more workers.
local function reserve(entry, job)
  local worker = best_holder(job.prefixes)
  local load = worker and load_of(worker)
  if not load or load.running >= 1.5 * call.running + 4 then return false end
  job.reserved_for = worker
  if load.free < 1 then return false end
  load.running, load.free = load.running + 1, load.free - 1
  if worker == me then return false end
  redis.call('HSET', K.worker .. worker, 'running', load.running, 'free', load.free)
  redis.call('ZADD', K.reserved, now + limits.affinity, entry)
  redis.call('XADD', K.signal .. worker, 'MAXLEN', 1, '*', 'kind', 'work')
  redis.call('EXPIRE', K.signal .. worker, 60)
  return true
end

-- Opens to all workers the requests that have waited long enough for one.
local function end_reservations()
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', K.reserved, '-inf', now, 'LIMIT', 0, 1000)) do
    redis.call('ZREM', K.reserved, entry)
    redis.call('HDEL', K.job .. entry, 'reserved_for')
    work_added = true
  end
end

-- Returns the message of a redis.pcall that has failed.
local function failure_of(result) return type(result) == 'table' and result.err end

-- Appends an event to a reply stream, and returns Redis's error if it refuses. Event N has the
-- stream id 1-N, so a reader's position stays valid even when a lost reply is written again. The
-- first event also says which request it answers.
local function store_event(w, job, number, event, is_final)
  -- An error may end a reply that has fewer stored chunks than its reader has had. It is placed
  -- behind those, or the reader would never see it.
  local place = is_final and math.max(number, tonumber(job.published or 0)) or number
  local entry = { '1-' .. place, 'json', event, 'v', call.format }
  if number == 0 and job.digest then
    entry = { '1-' .. place, 'json', event, 'v', call.format, 'digest', job.digest, 'entry', job.origin }
  end
  if is_final and number == 0 and #event < 4096 then
    -- A stream sets 4 KB aside for later entries, and a copy of it does not, so a short reply is
    -- built in a scratch key and copied. If the ACL lacks COPY, the plain XADD below stores it.
    redis.call('XADD', K.draft, unpack(entry))
    local is_copied = redis.pcall('COPY', K.draft, job.reply) == 1
    redis.call('DEL', K.draft)
    if is_copied then return end
  end
  local problem = failure_of(redis.pcall('XADD', job.reply, unpack(entry)))
  if not (problem and w.force) then return problem end
  redis.call('DEL', job.reply)
  redis.call('XADD', job.reply, unpack(entry))
end

-- Stores one request's new events and journal bytes (a Write in exchange.py). Then it finishes the
-- request, releases it, or renews its lease.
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
    -- Redis has lost writes that it had confirmed. The request is released, so that its next holder
    -- goes on from what Redis does have.
    redis.call('HSET', key, 'published', w.events_before)
    release(w.entry, job)
    return table.insert(lost, w.holder)
  end

  local problem
  if w.journal and w.journal_before == 0 then -- this also replaces a journal that was of no use
    redis.call('SET', K.journal .. w.entry, ARGV[next_part - 1])
  elseif w.journal then
    problem = failure_of(redis.pcall('SETRANGE', K.journal .. w.entry, w.journal_before, ARGV[next_part - 1]))
  end
  if problem then return table.insert(refused, { w.holder, problem }) end

  local final, events = w.outcome == 'finished', w.events_before + w.events
  -- A forced write carries only a final event. If an earlier call stored chunks and its result was
  -- lost, those chunks stay, and that event goes behind them.
  local ahead = w.force and math.max(0, stored - w.events_before) or 0
  first, events = first - ahead, events + ahead
  for number = stored, events - 1 do
    local event = ARGV[first + number - w.events_before]
    if not (final and job.channel) then
      problem = store_event(w, job, number, event, final and number == events - 1)
      if problem then return table.insert(refused, { w.holder, problem }) end
    end
    local unheard = number >= tonumber(job.published or 0) or (final and number == events - 1)
    -- One client's forbidden `reply_to` must not stop the replies to others.
    if job.channel and unheard then redis.pcall('PUBLISH', job.channel, event) end
  end
  redis.call('EXPIRE', job.reply, (final and job.channel) and 0 or limits.reply_ttl)
  if final then
    if w.next_turn then table.insert(cached, w.next_turn .. ' ' .. (job.prefixes or '')) end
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

-- Adds a request for this worker: one that came by pub/sub, or one that Redis has lost.
local function add_request(addition, data)
  local entry = redis.call('XADD', K.requests, '*', 'json', data, 'v', call.format)
  for _, field in ipairs({ 'channel', 'origin', 'published', 'fingerprint' }) do
    if addition[field] then redis.call('HSET', K.job .. entry, field, addition[field]) end
  end
end

-- Returns whether a cancel may have overtaken its request: another worker may have read an earlier
-- entry, and not have registered it yet.
local oldest_unregistered -- it is looked for once in a call, and is false if there is none
local function may_have_overtaken(entry)
  if oldest_unregistered == nil then
    local in_this_call = {}
    for _, registration in ipairs(call.registrations) do in_this_call[registration.entry] = true end
    oldest_unregistered = false
    for _, pending in ipairs(redis.call('XPENDING', K.requests, group, '-', '+', 20000)) do
      if not (in_this_call[pending[1]] or redis.call('HGET', K.job .. pending[1], 'holder')) then
        oldest_unregistered = sortable(pending[1])
        break
      end
    end
    -- After a loss of data, workers add their requests again, so any cancel may be ahead of one.
    local lost_at = tonumber(redis.call('HGET', K.meta, 'lost_at') or 0)
    if now < lost_at + NOTICE_MS then oldest_unregistered = '' end
  end
  return oldest_unregistered and oldest_unregistered < sortable(entry)
end

-- Deletes the request with this id and its reply, unless that request was submitted after `entry`,
-- which asks for this. A worker that runs it is told at its next call that it is missing, and
-- stops.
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

-- Carries out the cancel in `entry` on all earlier requests with this id. One that waits is moved
-- to the front, to be answered at once. For one that is held, a signal wakes its worker. If the
-- entry has the field `forget`, the request is erased instead, and gets no reply.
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

-- Returns whether a new request of this size would pass --max-waiting or --max-waiting-bytes.
local function is_full(bytes)
  local waiting = redis.call('ZCOUNT', K.waiting, '(-inf', '+inf') - call.free_slots
  if waiting < 0 then return false end
  if waiting >= limits.waiting then return true end
  local excess = (redis.call('HGET', K.meta, 'waiting_bytes') or 0) + bytes - limits.waiting_bytes
  if excess <= 0 then return false end
  -- The requests that this call has free slots for will not wait, so their bytes do not count.
  local admitted = redis.call('ZRANGEBYSCORE', K.waiting, '(-inf', '+inf', 'LIMIT', 0, call.free_slots)
  for _, member in ipairs(admitted) do
    excess = excess - (redis.call('HGET', K.job .. entry_of(member), 'bytes') or 0)
  end
  return excess > 0
end

-- A new entry whose id is already active is normally dropped as a repeat. But if someone has
-- deleted the earlier entry from the stream, the new one takes its place, and goes on from any
-- chunks that were sent. Returns whether the new entry has taken that place.
local function replace_deleted(entry, job, reply)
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

-- Takes an entry that this worker has parsed (a Registration in exchange.py). A cancel is carried
-- out, a repeat of an id is dropped, and any other request gets its job and begins to wait.
local function register(registration)
  local entry = registration.entry
  local job = job_of(entry)
  -- An entry may be registered already, since a consumer group that was made anew reads all again.
  if job.holder or redis.call('XACK', K.requests, group, entry) == 0 or job.reply then return end
  if registration.cancels then
    cancel(registration.id, entry)
    return remove(entry, job)
  end

  job.origin = job.origin or entry
  job.id = registration.id or job.origin
  local reply = job.channel and K.relayed .. job.origin or K.reply .. job.id
  local notice = redis.call('GET', K.cancel .. job.id) or ''
  job.cancelled = notice > sortable(job.origin) and 1 or nil
  if job.cancelled and notice:sub(-1) == ERASED then return remove(entry, job) end
  job.digest = registration.digest
  job.deadline = registration.timeout and milliseconds(job.origin) + registration.timeout
  local is_new
  if redis.call('HSETNX', K.active, reply, entry) == 0 then
    is_new = replace_deleted(entry, job, reply)
  else
    is_new = redis.call('EXISTS', reply) == 0
    if not is_new then redis.call('HDEL', K.active, reply) end
  end
  if not is_new then return remove(entry, job) end -- this id has run, or is running
  job.reply, job.priority, job.bytes = reply, registration.priority, registration.bytes
  job.quick = registration.quick and 1
  job.refusal = not job.quick and is_full(job.bytes) and 'overloaded' or nil
  -- A request that is answered at once does not count against the limit on waiting bytes.
  if job.quick or job.refusal then job.bytes = 0 end
  job.prefixes = registration.prefixes
  local is_routed = job.prefixes and not (job.quick or job.refusal or job.cancelled)
  local is_announced = is_routed and reserve(entry, job)

  local fields = {}
  for field, value in pairs(job) do
    table.insert(fields, field)
    table.insert(fields, value)
  end
  redis.call('HSET', K.job .. entry, unpack(fields))
  redis.call('SADD', K.named .. job.id, entry)
  enqueue(entry, job, is_announced)
end

-- Hands an entry to this worker to parse, although another call has read it before.
local function return_unregistered(entry)
  if result_bytes < limits.batch_bytes then table.insert(unregistered, read_body(entry)) end
end

-- Recovers the entries that were handed to this worker in a result that never reached it.
local function recover_own()
  for _, pending in ipairs(redis.call('XPENDING', K.requests, group, '-', '+', 20000, me)) do
    local entry, job = pending[1], job_of(pending[1])
    if not job.holder then
      return_unregistered(entry)
    elseif tonumber(job.call) > call.last_answered then
      release(entry, job)
    end
  end
end

-- Takes back the entries whose leases have lapsed, removes the workers whose leases have, and
-- releases the orphans whose workers are gone.
local function reclaim()
  local idle = redis.call('XPENDING', K.requests, group, 'IDLE', limits.lease, '-', '+', 1000)
  for _, pending in ipairs(idle) do
    local entry, job = pending[1], job_of(pending[1])
    if not job.holder then
      return_unregistered(entry)
    elseif pending[3] >= tonumber(job.lease) then
      strike(entry, job)
    end
  end
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.leases, '-inf', '(' .. now)) do
    remove_worker(worker)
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

-- Hands a waiting request to this worker, with the journal and chunks of any earlier holder.
local function take(entry, job, alone)
  dequeue(entry, job)
  claim(entry)

  local chunks, journal = {}, ''
  if job.call then -- it has been taken before
    journal = redis.call('GET', K.journal .. entry) or ''
    for i, event in ipairs(redis.pcall('XRANGE', job.reply, '-', '+')) do chunks[i] = event[2][2] end
    -- The reply stream was trimmed or has expired. The worker writes it again from the journal.
    if #chunks ~= tonumber(job.events) then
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
  result_bytes = result_bytes + #journal
  table.insert(taken, { cjson.encode(job), read_body(entry), journal, chunks })
end

-- Takes waiting requests for this worker, in order, while it has slots for them. Requests that have
-- timed out go first, and need no slot. Returns true if it stopped only to keep the result short,
-- so that the worker should call again at once.
local function take_waiting()
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', K.deadlines, '-inf', now, 'LIMIT', 0, 256)) do
    redis.call('ZADD', K.waiting, 'XX', AT_ONCE, sortable(entry))
    redis.call('ZREM', K.deadlines, entry)
  end
  end_reservations()
  local admitted, skipped, passed_over = 0, 0, 0
  while #taken < limits.batch and result_bytes < limits.batch_bytes do
    local member, rank = unpack(redis.call('ZRANGE', K.waiting, skipped, skipped, 'WITHSCORES'))
    if not member then return false end
    local entry = entry_of(member)
    local job = job_of(entry)
    if not job.reply then -- someone has deleted its job
      redis.call('ZREM', K.waiting, member)
    elseif call.purge and milliseconds(entry) > call.purge.before then
      skipped = skipped + 1
    elseif call.purge or rank == AT_ONCE then
      take(entry, job, false)
    elseif job.fingerprint and other_fingerprints()[job.fingerprint] then
      -- A reader has part of this reply, and a worker of the model that wrote that part is up.
      skipped = skipped + 1
    else
      -- Beyond the free slots, a request is taken only if it outranks one that is running.
      local to_beat = call.priorities_to_beat[admitted + 1 - call.free_slots]
      if admitted >= call.free_slots and not (to_beat and tonumber(job.priority) > to_beat) then
        return false
      end
      if job.reserved_for and job.reserved_for ~= me then
        -- Its wait for that worker counts from now, when it could first have run elsewhere.
        redis.call('ZADD', K.reserved, 'NX', now + limits.affinity, entry)
        skipped, passed_over = skipped + 1, passed_over + 1
        if passed_over == limits.batch then return false end
      else
        admitted = admitted + 1
        -- A request with strikes may be what kills workers. Alone, it can take no others with it.
        local alone = tonumber(job.strikes or 0) >= ALONE_STRIKES
        if alone and not (call.idle and admitted == 1) then return false end
        take(entry, job, alone)
        if alone then return false end
      end
    end
  end
  return true
end

-- For a purge: takes every held request from its worker, which finds out at its next call and
-- stops.
local function seize_running()
  for _, entry in pairs(as_table(redis.call('HGETALL', K.active))) do
    if redis.call('HGET', K.job .. entry, 'holder') then
      redis.call('HSET', K.job .. entry, 'cancelled', 1)
      release(entry, job_of(entry))
    end
  end
  signal('cancel')
end

-- For a purge: gets the entries that other workers have read but not registered, since it cannot
-- wait for their leases to lapse.
local function read_unregistered()
  for _, pending in ipairs(redis.call('XPENDING', K.requests, group, '-', '+', 20000)) do
    if not redis.call('HGET', K.job .. pending[1], 'holder') then return_unregistered(pending[1]) end
  end
end

-- Reads new entries for this worker to parse. It reads one at a time, since the result must stay
-- short and nothing tells an entry's size before it is read.
local function read_new()
  while #unregistered < limits.batch and result_bytes < limits.batch_bytes do
    local found = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', 1, 'STREAMS', K.requests, '>')
    if not found then return end
    table.insert(unregistered, read_body(unpack(found[1][2][1])))
  end
end

-- The main part.

-- A Redis that is out of memory refuses a script only at its first write. This write needs no
-- memory, so the rest of the call can run, finish requests, and so free some.
redis.call('HDEL', K.meta, '')

-- A worker numbers its calls, and Redis keeps the latest number. If that is not below this call's,
-- this call has arrived late. If it is below the last one that was answered, Redis has lost data.
local worker_state = as_table(redis.call('HGETALL', K.worker .. me))
local latest, forgot_at = tonumber(worker_state.call or 0), tonumber(worker_state.forgot_at or 0)
if latest >= call.number then return redis.error_reply('TRYAGAIN a later call came first') end
if latest < call.last_answered then
  forgot_at = call.number
  redis.call('HSET', K.meta, 'lost_at', now)
end

-- The consumer group is missing on a new queue, and after someone has deleted it or the stream.
if redis.pcall('XPENDING', K.requests, group, '-', '+', 1).err then
  redis.call('XGROUP', 'CREATE', K.requests, group, 0, 'MKSTREAM')
  for _, entry in pairs(as_table(redis.call('HGETALL', K.active))) do
    if redis.call('HGET', K.job .. entry, 'holder') then watch_orphan(entry) end
  end
end
local heartbeat, standing_by, has_rival, more = call.heartbeat, false, false, false
local obstacle = (heartbeat or call.purge) and join(heartbeat)
if obstacle then return obstacle end
if heartbeat then standing_by, has_rival = elect(heartbeat), next(other_fingerprints()) ~= nil end

for _, w in ipairs(call.writes) do write(w) end
if #cached > 0 then note_prefixes() end
-- Additions are numbered too, so that one that is sent again is added only once.
local added = tonumber(worker_state.added or 0)
for i, addition in ipairs(call.additions) do
  if addition.number > added then
    add_request(addition, ARGV[next_part + i - 1])
    added = addition.number
  end
end
redis.call('HSET', K.worker .. me, 'call', call.number, 'added', added, 'forgot_at', forgot_at)
redis.call('EXPIRE', K.worker .. me, 86400)
for _, registration in ipairs(call.registrations) do register(registration) end
if heartbeat then recover_own() end
if heartbeat and heartbeat.reclaim then reclaim() end
if call.purge and call.purge.running then seize_running() end
if call.taking then
  more = take_waiting()
  redis.call('HSET', K.worker .. me,
    'running', call.running + #taken, 'free', math.max(0, call.free_slots - #taken))
  if call.purge then read_unregistered() end
  read_new()
elseif call.purge or (heartbeat and heartbeat.leaving) then
  remove_worker(me)
end

local waiting = redis.call('ZCARD', K.waiting)
if work_added and waiting > 0 then signal('work') end
-- The count of waiting bytes drifts if someone deletes a job, so an empty queue resets it.
if heartbeat and waiting == 0 then redis.call('HSET', K.meta, 'waiting_bytes', 0) end
-- The worker is told to call again when the next timeout or reservation ends, or -1 if none will.
local call_again = more and 0 or -1
for _, key in ipairs(waiting > 0 and not more and { K.deadlines, K.reserved } or {}) do
  local due = redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  local wait = due and math.max(0, due - now)
  if wait and (call_again < 0 or wait < call_again) then call_again = wait end
end
local has_peers = redis.call('ZCARD', K.leases) > 1
local data_lost = forgot_at > call.last_answered
local state = { data_lost, standing_by, has_rival, has_peers, waiting, call_again }
return { false, state, refused, lost, missing, cancelled, unregistered, taken }
