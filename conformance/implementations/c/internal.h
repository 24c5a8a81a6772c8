// What the transport's own files share. Include it first: it chooses the system's interfaces.

#ifndef INTERNAL_H
#define INTERNAL_H

#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE

#include <poll.h>

#include "transport.h"

enum { WORD_SIZE = 4, MAX_LISTENERS = 8 };

typedef struct {
    int fd; // -1 before the join and after a failure
    uint32_t rank;
    size_t moved; // bytes, in the transfer that is under way
} Peer;

struct Transport {
    uint32_t rank, world_size;
    int timeout_ms;
    size_t peer_count;
    Peer *peers;
    struct pollfd *watched; // one for each peer
    unsigned char *frames;  // kept between calls, as fresh memory is slow to touch
    size_t frames_size;
};

typedef struct {
    int fds[MAX_LISTENERS];
    size_t count;
} Listeners;

// Milliseconds on the monotonic clock.
typedef int64_t Deadline;

// Always returns false.
bool fail(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

Deadline deadline_after(int timeout_ms);
// These three set errno when they fail.
bool wait_for(struct pollfd *watched, size_t count, Deadline deadline);
int accept_from(int listener);
int port_of(int listener);
// Whether errno means no more than "not now".
bool should_retry(void);

// These two give the bare cause as their error.
bool listen_on(const char *address, Listeners *listeners, Error *error);
int connect_to(const char *address, Deadline deadline, Error *error);
void close_listeners(Listeners *listeners);
// As close(2), but what has been sent is still delivered if input is unread.
void hang_up(int fd);
// As send(2), but a dead peer raises no SIGPIPE.
ptrdiff_t send_quietly(int fd, const void *bytes, size_t size);

static inline uint32_t load_word(const unsigned char *bytes) {
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

static inline void store_word(unsigned char *bytes, uint32_t word) {
    bytes[0] = word & 0xff;
    bytes[1] = word >> 8 & 0xff;
    bytes[2] = word >> 16 & 0xff;
    bytes[3] = word >> 24;
}

#endif
