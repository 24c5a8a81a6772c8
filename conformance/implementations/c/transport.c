// Implements send, recv and the all-reduce. join.c creates the transport.

#include "internal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Without a limit, four bytes from a peer could make this process allocate 16 GiB.
enum { MAX_ELEMENTS = 1 << 26 };

typedef enum {
    WRITE,      // write the same bytes to each peer
    READ,       // read `size` bytes from each peer, into consecutive parts of `bytes`
    READ_ROUND, // like READ, and check that each peer's bytes are exactly one frame
} Action;

typedef struct {
    Action action;
    Peer *peers;
    size_t peer_count;
    unsigned char *bytes;
    size_t size;
} Transfer;

static size_t frame_size(size_t count) {
    return WORD_SIZE * (1 + count);
}

// Values are copied as bits, because a floating-point operation could alter a signalling NaN.
static void encode(unsigned char *frame, const float *values, size_t count) {
    store_word(frame, count);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        store_word(frame + frame_size(i), bits);
    }
}

static void decode(float *values, const unsigned char *body, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = load_word(body + WORD_SIZE * i);
        memcpy(&values[i], &bits, sizeof bits);
    }
}

static void add_frame(unsigned char *sum, const unsigned char *frame, size_t size) {
    for (size_t at = WORD_SIZE; at < size; at += WORD_SIZE) {
        union {
            uint32_t bits;
            float value;
        } total = {load_word(sum + at)}, term = {load_word(frame + at)};
        total.value += term.value;
        store_word(sum + at, total.bits);
    }
}

// Closes every connection, and returns false.
static bool disconnect(Transport *transport) {
    for (Peer *peer = transport->peers; peer < transport->peers + transport->peer_count; peer++) {
        if (peer->fd >= 0)
            hang_up(peer->fd);
        peer->fd = -1;
    }
    return false;
}

static bool check_peer(const Transport *transport, uint64_t peer, Error *error) {
    return peer < transport->peer_count ||
           fail(error, "peer index %" PRIu64 " out of range (have %zu peers)", peer,
                transport->peer_count);
}

// Makes room for `frames` frames of `count` elements.
static bool reserve(Transport *transport, size_t frames, size_t count, Error *error) {
    if (count > MAX_ELEMENTS)
        return fail(error, "a frame of %zu elements is over the limit of %d", count, MAX_ELEMENTS);
    if (frame_size(count) <= transport->frames_size / frames)
        return true;
    free(transport->frames);
    transport->frames = calloc(frames, frame_size(count));
    transport->frames_size = transport->frames ? frames * frame_size(count) : 0;
    return transport->frames || fail(error, "out of memory");
}

// Reads or writes as many of one peer's bytes as is possible without blocking.
static bool advance(const Transfer *transfer, size_t index, Error *error) {
    Peer *peer = &transfer->peers[index];
    bool writing = transfer->action == WRITE;
    unsigned char *bytes = transfer->bytes + (writing ? 0 : index * transfer->size);
    size_t left = transfer->size - peer->moved;
    ptrdiff_t size = writing ? send_quietly(peer->fd, bytes + peer->moved, left)
                             : read(peer->fd, bytes + peer->moved, left);
    if (size < 0 && should_retry())
        return true;
    if (size <= 0)
        return fail(error, "rank %" PRIu32 ": %s", peer->rank,
                    size < 0 ? strerror(errno) : "the stream ended");
    peer->moved += size;
    size_t expected = transfer->size / WORD_SIZE - 1;
    if (transfer->action == READ_ROUND && peer->moved >= WORD_SIZE && load_word(bytes) != expected)
        return fail(error,
                    "rank %" PRIu32 ": allreduce length mismatch: expected %zu, got %" PRIu32,
                    peer->rank, expected, load_word(bytes));
    return true;
}

// Serves all the peers at once, so that a dead peer is noticed while another is silent.
static bool run(Transport *transport, Transfer transfer, Deadline deadline, Error *error) {
    struct pollfd *watched = transport->watched;
    for (size_t i = 0; i < transfer.peer_count; i++) {
        if (transfer.peers[i].fd < 0)
            return fail(error, "the transport is closed");
        transfer.peers[i].moved = 0;
        short events = transfer.action == WRITE ? POLLOUT : POLLIN;
        // Assume at first that the socket is ready, which saves a poll if it is.
        watched[i] = (struct pollfd){transfer.peers[i].fd, events, transfer.size ? events : 0};
    }
    for (;;) {
        const Peer *awaited = NULL;
        for (size_t i = 0; i < transfer.peer_count; i++) {
            if (watched[i].fd >= 0 && watched[i].revents && !advance(&transfer, i, error))
                return disconnect(transport);
            if (transfer.peers[i].moved == transfer.size)
                watched[i].fd = -1;
            else if (!awaited)
                awaited = &transfer.peers[i];
        }
        if (!awaited)
            return true;
        if (!wait_for(watched, transfer.peer_count, deadline)) {
            fail(error, "rank %" PRIu32 ": %s", awaited->rank, strerror(errno));
            return disconnect(transport);
        }
    }
}

bool transport_send(Transport *transport, uint64_t peer, const float *values, size_t count,
                    Error *error) {
    if (!check_peer(transport, peer, error) || !reserve(transport, 1, count, error))
        return false;
    encode(transport->frames, values, count);
    Transfer frame = {WRITE, &transport->peers[peer], 1, transport->frames, frame_size(count)};
    return run(transport, frame, deadline_after(transport->timeout_ms), error);
}

float *transport_recv(Transport *transport, uint64_t peer, size_t *count, Error *error) {
    if (!check_peer(transport, peer, error))
        return NULL;
    Deadline deadline = deadline_after(transport->timeout_ms);
    Peer *sender = &transport->peers[peer];
    unsigned char header[WORD_SIZE];
    if (!run(transport, (Transfer){READ, sender, 1, header, WORD_SIZE}, deadline, error))
        return NULL;
    *count = load_word(header);
    if (reserve(transport, 1, *count, error)) {
        Transfer body = {READ, sender, 1, transport->frames, WORD_SIZE * *count};
        if (!run(transport, body, deadline, error))
            return NULL;
        // Allocate one extra element, because malloc may return NULL for a size of 0.
        float *values = malloc((*count + 1) * sizeof *values);
        if (values) {
            decode(values, body.bytes, *count);
            return values;
        }
        fail(error, "out of memory");
    }
    disconnect(transport);
    return NULL;
}

bool transport_allreduce_sum(Transport *transport, float *buffer, size_t count, Error *error) {
    size_t peer_count = transport->peer_count, size = frame_size(count);
    if (!reserve(transport, 1 + peer_count, count, error))
        return false;
    Deadline deadline = deadline_after(transport->timeout_ms);
    unsigned char *own = transport->frames, *theirs = own + size;
    Transfer outgoing = {WRITE, transport->peers, peer_count, own, size};
    Transfer incoming = {READ_ROUND, transport->peers, peer_count, theirs, size};
    encode(own, buffer, count);
    if (transport->rank != 0) {
        if (!run(transport, outgoing, deadline, error) ||
            !run(transport, incoming, deadline, error))
            return false;
        decode(buffer, theirs + WORD_SIZE, count);
        return true;
    }
    if (!run(transport, incoming, deadline, error))
        return false;
    for (size_t i = 0; i < peer_count; i++)
        add_frame(own, theirs + i * size, size);
    if (!run(transport, outgoing, deadline, error))
        return false;
    decode(buffer, own + WORD_SIZE, count);
    return true;
}

bool aggregator_aggregate(Aggregator aggregator, float *gradients, size_t count, Error *error) {
    return transport_allreduce_sum(aggregator.transport, gradients, count, error);
}

uint32_t transport_rank(const Transport *transport) {
    return transport->rank;
}

uint32_t transport_world_size(const Transport *transport) {
    return transport->world_size;
}

void transport_close(Transport *transport) {
    if (!transport)
        return;
    if (transport->peers)
        disconnect(transport);
    free(transport->peers);
    free(transport->watched);
    free(transport->frames);
    free(transport);
}
