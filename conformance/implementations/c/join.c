// Creates a transport by joining a world, as the coordinator or as a worker.

#include "internal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_WORLD_SIZE = 1 << 16,
    // The coordinator drops a connection that announces this rank or higher. The first four bytes
    // of HTTP, of TLS and of a big-endian rank all decode to such a number.
    FIRST_STRAY_RANK = 1 << 16,
};

typedef struct {
    unsigned char bytes[WORD_SIZE];
    size_t filled;
} Announcement;

// Watches the listeners and all new connections at once, so a silent client cannot block the join.
typedef struct {
    struct pollfd *watched; // the listeners come first
    Announcement *announcements;
    size_t count, capacity, vacancies;
} Acceptor;

static Transport *new_transport(uint64_t rank, uint64_t world_size, int timeout_ms, Error *error) {
    if (world_size == 0) {
        fail(error, "world_size must be > 0");
        return NULL;
    }
    if (world_size > MAX_WORLD_SIZE) {
        fail(error, "world_size %" PRIu64 " is over the limit of %d", world_size, MAX_WORLD_SIZE);
        return NULL;
    }
    if (rank >= world_size) {
        fail(error, "invalid worker rank %" PRIu64 " in a world of %" PRIu64, rank, world_size);
        return NULL;
    }
    size_t peer_count = rank == 0 ? world_size - 1 : 1;
    Transport *transport = calloc(1, sizeof *transport);
    // Allocate one extra element, because calloc may return NULL for a size of 0.
    if (!transport || !(transport->peers = calloc(peer_count + 1, sizeof(Peer))) ||
        !(transport->watched = calloc(peer_count + 1, sizeof(struct pollfd)))) {
        transport_close(transport);
        fail(error, "out of memory");
        return NULL;
    }
    transport->rank = rank;
    transport->world_size = world_size;
    transport->timeout_ms = timeout_ms;
    transport->peer_count = peer_count;
    for (size_t i = 0; i < peer_count; i++)
        transport->peers[i] = (Peer){.fd = -1, .rank = rank == 0 ? i + 1 : 0};
    return transport;
}

static bool watch(Acceptor *acceptor, int fd, Error *error) {
    if (acceptor->count == acceptor->capacity) {
        size_t capacity = 2 * acceptor->capacity + 8;
        struct pollfd *watched = realloc(acceptor->watched, capacity * sizeof *watched);
        if (!watched)
            return fail(error, "out of memory");
        acceptor->watched = watched;
        Announcement *announcements =
            realloc(acceptor->announcements, capacity * sizeof(Announcement));
        if (!announcements)
            return fail(error, "out of memory");
        acceptor->announcements = announcements;
        acceptor->capacity = capacity;
    }
    acceptor->watched[acceptor->count] = (struct pollfd){.fd = fd, .events = POLLIN};
    acceptor->announcements[acceptor->count++].filled = 0;
    return true;
}

static void unwatch(Acceptor *acceptor, size_t index) {
    acceptor->count--;
    acceptor->watched[index] = acceptor->watched[acceptor->count];
    acceptor->announcements[index] = acceptor->announcements[acceptor->count];
}

static bool accept_one(Acceptor *acceptor, int listener, Error *error) {
    int fd = accept_from(listener);
    if (fd < 0)
        return should_retry() || errno == ECONNABORTED ||
               fail(error, "coordinator failed to accept: %s", strerror(errno));
    if (watch(acceptor, fd, error))
        return true;
    close(fd);
    return false;
}

static bool read_rank(Acceptor *acceptor, size_t index, Transport *transport, Error *error) {
    int fd = acceptor->watched[index].fd;
    Announcement *heard = &acceptor->announcements[index];
    ssize_t size = read(fd, heard->bytes + heard->filled, WORD_SIZE - heard->filled);
    if (size < 0 && should_retry())
        return true;
    if (size > 0 && (heard->filled += size) < WORD_SIZE)
        return true;
    if (size <= 0 || load_word(heard->bytes) >= FIRST_STRAY_RANK) {
        close(fd);
        unwatch(acceptor, index);
        return true;
    }
    uint32_t rank = load_word(heard->bytes);
    if (rank == 0 || rank >= transport->world_size)
        return fail(error, "invalid worker rank %" PRIu32, rank);
    if (transport->peers[rank - 1].fd >= 0)
        return fail(error, "two workers announced rank %" PRIu32, rank);
    transport->peers[rank - 1].fd = fd;
    acceptor->vacancies--;
    unwatch(acceptor, index);
    return true;
}

static uint32_t first_missing_rank(const Transport *transport) {
    const Peer *peer = transport->peers;
    while (peer->fd >= 0)
        peer++;
    return peer->rank;
}

static bool admit(Transport *transport, const Listeners *listeners, Error *error) {
    Deadline deadline = deadline_after(transport->timeout_ms);
    Acceptor acceptor = {.vacancies = transport->peer_count};
    bool ok = true;
    for (size_t i = 0; ok && i < listeners->count; i++)
        ok = watch(&acceptor, listeners->fds[i], error);
    while (ok && acceptor.vacancies > 0) {
        if (!wait_for(acceptor.watched, acceptor.count, deadline))
            ok = fail(error, "rank %" PRIu32 " did not join: %s", first_missing_rank(transport),
                      strerror(errno));
        // Iterate backwards, because `unwatch` moves the last entry into the gap.
        for (size_t i = acceptor.count; ok && i-- > 0;)
            if (acceptor.watched[i].revents)
                ok = i < listeners->count ? accept_one(&acceptor, acceptor.watched[i].fd, error)
                                          : read_rank(&acceptor, i, transport, error);
    }
    for (size_t i = listeners->count; i < acceptor.count; i++)
        close(acceptor.watched[i].fd);
    free(acceptor.watched);
    free(acceptor.announcements);
    return ok;
}

static bool bind_address(const char *address, Listeners *listeners, Error *error) {
    Error cause;
    return listen_on(address, listeners, &cause) ||
           fail(error, "coordinator failed to bind %s: %s", address, cause.message);
}

Transport *transport_coordinator(const char *address, uint64_t world_size, int timeout_ms,
                                 Error *error) {
    Listeners listeners = {0};
    Transport *transport = new_transport(0, world_size, timeout_ms, error);
    bool ok = transport && bind_address(address, &listeners, error) &&
              admit(transport, &listeners, error);
    close_listeners(&listeners);
    if (ok)
        return transport;
    transport_close(transport);
    return NULL;
}

Transport *transport_worker(const char *address, uint64_t rank, uint64_t world_size, int timeout_ms,
                            Error *error) {
    if (rank == 0) {
        fail(error, "worker rank must be > 0; use coordinator() for rank 0");
        return NULL;
    }
    Transport *transport = new_transport(rank, world_size, timeout_ms, error);
    if (!transport)
        return NULL;
    unsigned char announcement[WORD_SIZE];
    store_word(announcement, transport->rank);
    Error cause;
    int fd = transport->peers[0].fd = connect_to(address, deadline_after(timeout_ms), &cause);
    // A new socket always has room for four bytes.
    if (fd >= 0 && send_quietly(fd, announcement, WORD_SIZE) == WORD_SIZE)
        return transport;
    fail(error, "worker rank %" PRIu64 " failed to connect to %s: %s", rank, address,
         fd < 0 ? cause.message : strerror(errno));
    transport_close(transport);
    return NULL;
}

bool transport_loopback_pair(Transport *ends[2], int timeout_ms, Error *error) {
    Listeners listeners;
    if (!bind_address("127.0.0.1:0", &listeners, error))
        return false;
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", port_of(listeners.fds[0]));
    ends[0] = new_transport(0, 2, timeout_ms, error);
    ends[1] = ends[0] ? transport_worker(address, 1, 2, timeout_ms, error) : NULL;
    bool ok = ends[1] && admit(ends[0], &listeners, error);
    close_listeners(&listeners);
    if (!ok) {
        transport_close(ends[0]);
        transport_close(ends[1]);
    }
    return ok;
}
