#!lua
-- Store a partition's changes and its next offset, if the stored offset is the expected one.
-- With the shebang, Redis refuses the script up front when out of memory, instead of midway.
-- KEYS: the checkpoint, the set of entry names, then any streams or, on a cluster, the entries.
-- ARGV: previous offset, next offset, source id, is_snapshot, timestamp, revision or '',
--       chunk count; then the chunks of patches; then stream index, key, value for each output.
-- A patch is a length-prefixed name, a byte offset or -1, and length-prefixed data.
local checkpoint, entry_names = KEYS[1], KEYS[2]
if (redis.call('HGET', checkpoint, 'offset') or '') ~= ARGV[1] then
  return 0
end
if ARGV[6] ~= '' then
  if redis.call('HGET', checkpoint, 'revision') ~= ARGV[6] then
    return 0
  end
  redis.call('HINCRBY', checkpoint, 'revision', 1)
end

-- Entries share the checkpoint's hash tag, and so its node.
local prefix = checkpoint .. ':'
if ARGV[4] == '1' then
  for _, name in ipairs(redis.call('SMEMBERS', entry_names)) do
    redis.call('UNLINK', prefix .. name)
  end
  redis.call('UNLINK', entry_names)
end

local first_output = 8 + tonumber(ARGV[7])
for i = 8, first_output - 1 do
  local chunk, position = ARGV[i], 1
  while position <= #chunk do
    local name, byte_offset, data
    name, byte_offset, data, position = struct.unpack('<I4c0i4I4c0', chunk, position)
    if byte_offset >= 0 then
      redis.call('SETRANGE', prefix .. name, byte_offset, data)
    elseif data ~= '' then
      redis.call('SET', prefix .. name, data)
      redis.call('SADD', entry_names, name)
    else
      redis.call('UNLINK', prefix .. name)
      redis.call('SREM', entry_names, name)
    end
  end
end

for i = first_output, #ARGV, 3 do
  redis.call('XADD', KEYS[3 + ARGV[i]], '0-*', 't', ARGV[5], 'k', ARGV[i + 1], 'v', ARGV[i + 2])
end
redis.call('HSET', checkpoint, 'offset', ARGV[2], 'source', ARGV[3])
return 1
