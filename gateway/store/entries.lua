-- A store of entries that expire, within one budget of bytes. An entry's name is GROUP:DIGEST.
-- Past the budget, the largest group loses its least recently used entry, so that no group can
-- push out a smaller one.
--
-- ARGV: the operation, an entry's lifetime in seconds, a limit in bytes, and entries' names.

local prefix, operation, lifetime, limit = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local FIRST_NAME = 4
local OVERHEAD = 600 -- bytes that Redis spends on an entry beside its value

local sizes = prefix .. ":sizes" -- a hash of bytes by name, and their "total"
local groups = prefix .. ":groups" -- a sorted set of groups, by their bytes
local expiries = prefix .. ":expiries" -- a sorted set of all names, by their expiry
local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6

local function value_key(name) return prefix .. ":value:" .. name end
local function group_key(group) return prefix .. ":group:" .. group end -- like `expiries`
local function group_of(name) return string.match(name, "^[^:]+") end

local function add_bytes(group, bytes)
  redis.call("HINCRBY", sizes, "total", bytes)
  if tonumber(redis.call("ZINCRBY", groups, bytes, group)) <= 0 then
    redis.call("ZREM", groups, group)
  end
end

local function remove(name)
  local size = redis.call("HGET", sizes, name)
  if size and redis.call("ZSCORE", groups, group_of(name)) then add_bytes(group_of(name), -size) end
  redis.call("HDEL", sizes, name)
  redis.call("ZREM", expiries, name)
  redis.call("ZREM", group_key(group_of(name)), name)
  return redis.call("DEL", value_key(name))
end

local function renew(name)
  local group = group_key(group_of(name))
  redis.call("ZADD", expiries, now + lifetime, name)
  redis.call("ZADD", group, now + lifetime, name)
  for _, key in ipairs({ value_key(name), group, expiries, groups, sizes }) do
    redis.call("EXPIRE", key, lifetime)
  end
end

local operations = {}

-- Counts entries whose values have just been set, and evicts down to the limit.
function operations.add()
  for _, name in ipairs(redis.call("ZRANGEBYSCORE", expiries, "-inf", now, "LIMIT", 0, 100)) do
    remove(name)
  end
  for i = FIRST_NAME, #ARGV do
    local name = ARGV[i]
    local size = redis.call("STRLEN", value_key(name)) + OVERHEAD
    if redis.call("HSETNX", sizes, name, size) == 1 then add_bytes(group_of(name), size) end
    renew(name)
  end
  while tonumber(redis.call("HGET", sizes, "total") or 0) > limit do
    local group, bytes = unpack(redis.call("ZREVRANGE", groups, 0, 0, "WITHSCORES"))
    if not group then return redis.call("HDEL", sizes, "total") end
    local oldest = redis.call("ZRANGE", group_key(group), 0, 0)[1]
    if oldest then remove(oldest) else add_bytes(group, -bytes) end
  end
end

-- Returns the values and renews them, or nil if together they pass the limit.
function operations.get()
  local values, bytes = {}, 0
  for i = FIRST_NAME, #ARGV do
    bytes = bytes + redis.call("STRLEN", value_key(ARGV[i]))
    if bytes > limit then return nil end
    values[#values + 1] = redis.call("GET", value_key(ARGV[i]))
    if values[#values] then renew(ARGV[i]) end
  end
  return values
end

-- Returns how many of the entries there were.
function operations.delete()
  local count = 0
  for i = FIRST_NAME, #ARGV do count = count + remove(ARGV[i]) end
  return count
end

return operations[operation]()
