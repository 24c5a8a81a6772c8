-- A Wireshark dissector for the tcpreduce protocol:
--
--     tshark -X lua_script:tcpreduce.lua -r capture.pcap -Y tcpreduce
--
-- The protocol has no markers, so only a byte's position in the stream says what it means.
-- Wireshark's TCP layer shows a dissector neither the handshake nor resent segments, and gives it
-- no sequence numbers in the first pass of `tshark -2`. So the dissector `protocol` only claims
-- connections, and the postdissector `reader` recognises and reads them. The reader keeps only the
-- start of each frame, and never asks the TCP layer to reassemble anything.
--
-- A "message" is an announcement or a frame. A "reading" is what the reader found in one packet.

local protocol = Proto("tcpreduce", "tcpreduce all-reduce")
local reader = Proto("tcpreduce_reader", "tcpreduce stream reader")

local ANNOUNCEMENT, FROM_WORKER, FROM_COORDINATOR = 1, 2, 3
local TYPES = { "Announcement", "Frame from worker", "Frame from coordinator" }
local WORD = 4
local WRAP, HALF_WRAP = 0x100000000, 0x80000000
-- The largest rank and count that the reference accepts.
local MAX_RANK, MAX_COUNT = 0xFFFFFF, 0x10000000
-- A number up to this is probably a real rank or count, and not arbitrary bytes.
local MAX_SMALL = 0xFFFF
-- If this many segments wait behind a gap, the missing bytes are taken to be lost.
local MAX_HELD = 1024

local fields = {
    type = ProtoField.uint8("tcpreduce.type", "Type", base.DEC, TYPES),
    rank = ProtoField.uint32("tcpreduce.rank", "Worker rank"),
    frame = ProtoField.uint32("tcpreduce.frame", "Frame number"),
    count = ProtoField.uint32("tcpreduce.count", "Count"),
    value = ProtoField.float("tcpreduce.value", "Value"),
    omitted = ProtoField.uint32("tcpreduce.omitted", "Values not shown"),
    missing = ProtoField.uint64("tcpreduce.missing", "Bytes still to come"),
}
protocol.fields = fields

local function warning(name, group, text)
    return ProtoExpert.new("tcpreduce." .. name, text, expert.group[group], expert.severity.WARN)
end

local warnings = {
    zero_rank = warning("zero_rank", "PROTOCOL", "Rank 0 is the coordinator's"),
    large_rank = warning("large_rank", "PROTOCOL", "The rank is implausibly large"),
    large_count = warning("large_count", "PROTOCOL", "The count is implausibly large"),
    big_endian = warning("big_endian", "PROTOCOL", "The number looks big-endian"),
    no_start = warning("no_start", "UNDECODED", "The start of the connection was not captured"),
    gap = warning("gap", "UNDECODED", "Earlier bytes are missing"),
    stray = warning("stray", "UNDECODED", "The connection is not a worker's"),
}
protocol.experts = warnings

protocol.prefs.ports = Pref.range("TCP ports", "", "The ports of coordinators", 65535)
protocol.prefs.max_values = Pref.uint("Values to show", 64, "The most values shown for a frame")

local tcp = {}
for _, name in ipairs({ "stream", "flags", "seq_raw", "ack_raw", "len", "payload" }) do
    tcp[name] = Field.new("tcp." .. name)
end

-- Return the field of the innermost TCP header, since a tunnel may use TCP too.
local function tcp_field(name)
    local found = { tcp[name]() }
    return found[#found]
end

local function tcp_payload()
    local field = tcp_field("payload")
    return field and field.range
end

-- Connections are keyed by TCP stream, and readings by packet number. Wireshark revisits packets
-- in any order, so each reading is kept and shown again.
local connections, readings = {}, {}

function protocol.init()
    connections, readings = {}, {}
end

-- Following a connection

local function current_connection()
    local stream = tcp_field("stream")
    if stream then
        connections[stream.value] = connections[stream.value] or { flows = {} }
        return connections[stream.value]
    end
end

-- Return true for one direction of a connection, and false for the other.
local function direction(pinfo)
    if pinfo.src_port == pinfo.dst_port then
        return pinfo.src < pinfo.dst
    end
    return pinfo.src_port < pinfo.dst_port
end

-- A flow is one direction. `at` is the position of its next byte, counted from `origin`.
local function open_flow(connection, way, origin, first_type)
    connection.flows[way] = connection.flows[way] or {
        origin = origin,
        announces = first_type == ANNOUNCEMENT,
        at = 0,
        held = {},
        message = { type = first_type, start = 0, bytes = "", number = 1 },
    }
end

local function note_handshake(connection, way, acknowledges)
    local origin = tcp_field("seq_raw").value + 1
    open_flow(connection, way, origin, acknowledges and FROM_COORDINATOR or ANNOUNCEMENT)
    if acknowledges then
        open_flow(connection, not way, tcp_field("ack_raw").value, ANNOUNCEMENT)
    end
end

-- Return this packet's position in the flow. Sequence numbers wrap, so take the nearest.
local function position(flow)
    local ahead = tcp_field("seq_raw").value - flow.origin - flow.at
    return flow.at + (ahead + HALF_WRAP) % WRAP - HALF_WRAP
end

-- Return whether this packet is a worker's first, and holds nothing but a likely rank.
local function is_lone_rank(flow, payload)
    -- `position` is no use here, since it depends on how far the flow has been read.
    local opens = flow and flow.announces and flow.origin % WRAP == tcp_field("seq_raw").value
    if not (opens and payload and payload:len() == WORD and tcp_field("len").value == WORD) then
        return false
    end
    local rank = payload:le_uint()
    return rank > 0 and rank <= MAX_SMALL
end

local function claim(connection, pinfo)
    connection.claimed_at = connection.claimed_at or pinfo.number
end

local function read_header(connection, message)
    local a, b, c, d = message.bytes:byte(1, WORD)
    local number = ((d * 256 + c) * 256 + b) * 256 + a
    local swapped = ((a * 256 + b) * 256 + c) * 256 + d
    local announces = message.type == ANNOUNCEMENT
    -- A small big-endian count reads as a number within the limit, so it is tested separately.
    message.large = number > (announces and MAX_RANK or MAX_COUNT)
        or (number > MAX_RANK and swapped <= MAX_SMALL)
    message.swapped = message.large and swapped <= MAX_RANK and swapped
    if announces then
        connection.rank = number
        connection.stray = message.large and not message.swapped
    else
        message.count = number
    end
    message.rank = connection.rank
    message.stop = message.start + WORD + WORD * (message.count or 0)
end

local function end_of_shown(message)
    return message.start + WORD + WORD * math.min(message.count or 0, protocol.prefs.max_values)
end

local function successor(message)
    local announced = message.type == ANNOUNCEMENT
    return {
        type = announced and FROM_WORKER or message.type,
        number = announced and 1 or message.number + 1,
        start = message.stop,
        bytes = "",
    }
end

-- Add the messages that a segment completes to `reading`.
local function consume(connection, flow, segment, reading)
    flow.at = math.max(flow.at, segment.start)
    while flow.at < segment.stop and not connection.stray do
        local message = flow.message
        local upto = math.min(segment.stop, message.stop or message.start + WORD)
        -- Stop keeping bytes after a cut packet, since later ones would land in the wrong place.
        if message.start + #message.bytes == flow.at then
            local last = math.min(upto, end_of_shown(message)) - segment.start
            message.bytes = message.bytes .. segment.bytes:sub(flow.at - segment.start + 1, last)
        end
        flow.at = upto
        if not message.stop and upto == message.start + WORD then
            if #message.bytes < WORD then
                flow.lost = true
                return
            end
            read_header(connection, message)
            -- Show an implausible message now, since its values may never come.
            if message.large then
                table.insert(reading, { message = message, size = WORD })
            end
        end
        if upto == message.stop then
            if not message.large then
                table.insert(reading, { message = message, size = #message.bytes })
            end
            flow.message = successor(message)
        end
    end
end

-- Return whether the segment can be read now. A gap among values that are not shown does no harm.
local function can_consume(flow, segment)
    local message = flow.message
    local past_shown = message.stop and flow.at >= end_of_shown(message)
    return not flow.lost and segment.start <= (past_shown and message.stop or flow.at)
end

local function read_segment(connection, flow, segment)
    local reading, held, before = { start = segment.start }, flow.held, flow.at
    if not flow.lost then
        local place = #held + 1
        while place > 1 and held[place - 1].start > segment.start do
            place = place - 1
        end
        table.insert(held, place, segment)
        while held[1] and can_consume(flow, held[1]) do
            consume(connection, flow, table.remove(held, 1), reading)
        end
        if #held > MAX_HELD then
            flow.lost, flow.held = true, {}
        end
    end
    local message = flow.message
    if segment.stop <= before then
        reading.note = "Resent or late bytes"
    elseif flow.at < segment.stop or flow.lost then
        reading.problem = connection.stray and "stray" or "gap"
    elseif flow.at > message.start then
        reading.note = message.type == ANNOUNCEMENT and "Part of the announcement"
            or "Part of frame " .. message.number
        reading.missing = message.stop and message.stop - flow.at
    end
    return reading
end

local function read_packet(pinfo)
    local connection, flags, length = current_connection(), tcp_field("flags"), tcp_field("len")
    if not (connection and flags and length) then
        return nil
    end
    -- The SYN and ACK bits are tested with arithmetic, since Lua versions share no bit operations.
    local synchronises, acknowledges = flags.value % 4 >= 2, flags.value % 32 >= 16
    if synchronises then
        note_handshake(connection, direction(pinfo), acknowledges)
        return nil
    end
    local flow, payload = connection.flows[direction(pinfo)], tcp_payload()
    -- This is not registered as a heuristic. Wireshark skips those if either TCP port belongs to
    -- another protocol, and a worker's port is random.
    if not connection.claimed_at and is_lone_rank(flow, payload) then
        claim(connection, pinfo)
        -- Keep other dissectors off the packets that follow.
        pinfo.conversation = protocol
    end
    if length.value == 0 or pinfo.number < (connection.claimed_at or math.huge) then
        return nil
    end
    if not flow or connection.stray then
        return { problem = flow and "stray" or "no_start" }
    end
    local start = position(flow)
    local bytes = payload and payload:raw() or ""
    local segment = { start = start, stop = start + length.value, bytes = bytes }
    return read_segment(connection, flow, segment)
end

-- Showing a packet

local function describe(message)
    if message.type == ANNOUNCEMENT then
        return "Announcement of rank " .. message.rank
    end
    local way = message.type == FROM_WORKER and "from" or "to"
    local rank, plural = message.rank or "?", message.count == 1 and "" or "s"
    return ("Frame %d %s rank %s, %d value%s"):format(
        message.number, way, rank, message.count, plural)
end

local function show_message(tree, message, range)
    local summary, header = describe(message), range:range(0, WORD)
    local item = tree:add(protocol, range):append_text(": " .. summary)
    item:add(fields.type, message.type):set_generated()
    local number
    if message.type == ANNOUNCEMENT then
        number = item:add_le(fields.rank, header)
        if message.rank == 0 then
            number:add_proto_expert_info(warnings.zero_rank)
        end
    else
        if message.rank then
            item:add(fields.rank, message.rank):set_generated()
        end
        item:add(fields.frame, message.number):set_generated()
        number = item:add_le(fields.count, header)
        local shown = math.floor(range:len() / WORD) - 1
        for index = 1, shown do
            item:add_le(fields.value, range:range(WORD * index, WORD))
        end
        if shown < message.count then
            item:add(fields.omitted, message.count - shown):set_generated()
        end
    end
    if message.large then
        number:add_proto_expert_info(message.count and warnings.large_count or warnings.large_rank)
    end
    if message.swapped then
        local text = ("Looks like %d in big-endian"):format(message.swapped)
        number:add_proto_expert_info(warnings.big_endian, text)
        return ("%s [big-endian %d?]"):format(summary, message.swapped)
    end
    return message.large and summary .. " [implausible]" or summary
end

local UNDECODED = {
    no_start = "Not decoded: the start of the connection was not captured",
    gap = "Not decoded: earlier bytes are missing",
    stray = "Not decoded: the connection is not a worker's",
}

-- Text behind a column's fence survives `set`. Of that text, only the TCP layer's notes are wanted,
-- and not the words of another protocol that has the same TCP port.
local function replace_columns(columns, summary)
    local notes = ""
    for note in tostring(columns.info):gmatch("%[TCP [^]]*%] ") do
        notes = notes .. note
    end
    columns.protocol:clear_fence()
    columns.protocol:set("TCPREDUCE")
    columns.info:clear_fence()
    columns.info:set(notes .. summary)
end

local function show(reading, payload, pinfo, tree)
    local summaries = {}
    for index, entry in ipairs(reading) do
        local message, range = entry.message, nil
        local offset = message.start - reading.start
        if payload and offset >= 0 and offset + entry.size <= payload:len() then
            range = payload:range(offset, entry.size)
        else
            local bytes = ByteArray.new(message.bytes:sub(1, entry.size), true)
            range = bytes:tvb("Reassembled tcpreduce"):range()
        end
        summaries[index] = show_message(tree, message, range)
    end
    local note = reading.note or UNDECODED[reading.problem]
    if note then
        local item = tree:add(protocol):append_text(": " .. note)
        if reading.problem then
            item:add_proto_expert_info(warnings[reading.problem])
        elseif reading.missing then
            item:add(fields.missing, UInt64.new(reading.missing)):set_generated()
        end
        table.insert(summaries, note)
    end
    replace_columns(pinfo.cols, table.concat(summaries, "; "))
end

function reader.dissector(_, pinfo, tree)
    readings[pinfo.number] = readings[pinfo.number] or read_packet(pinfo)
    if readings[pinfo.number] then
        show(readings[pinfo.number], tcp_payload(), pinfo, tree)
    end
    -- Consuming no bytes keeps the reader out of every packet's list of protocols.
    return 0
end

register_postdissector(reader)

-- Claiming a connection by its TCP port

function protocol.dissector(tvb, pinfo)
    local connection = current_connection()
    if connection then
        claim(connection, pinfo)
    end
    return tvb:len()
end

local by_port, registered = DissectorTable.get("tcp.port"), ""
by_port:add_for_decode_as(protocol)

function protocol.prefs_changed()
    if registered ~= "" then
        by_port:remove(registered, protocol)
    end
    registered = protocol.prefs.ports
    if registered ~= "" then
        by_port:add(registered, protocol)
    end
end
