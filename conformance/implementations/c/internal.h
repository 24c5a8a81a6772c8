// The transport's private declarations. Include this file first: it defines feature test macros.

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
    size_t moved; // bytes read or written so far in the current transfer
} Peer;

struct Transport {
    uint32_t rank, world_size;
    int timeout_ms;
    size_t peer_count;
    Peer *peers;
    struct pollfd *watched; // one for each peer
    unsigned char *frames;  // reused between calls, to avoid the page faults of fresh memory
    size_t frames_size;
};

typedef struct {
    int fds[MAX_LISTENERS];
    size_t count;
} Listeners;

// A deadline is a time on the monotonic clock, in milliseconds.
typedef int64_t Deadline;

// Formats a message into `error`, and returns false.
bool fail(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

Deadline deadline_after(int timeout_ms);
// The next three functions set errno when they fail.
bool wait_for(struct pollfd *watched, size_t count, Deadline deadline);
int accept_from(int listener);
int port_of(int listener);
// Returns true if errno says only that the call would block or was interrupted.
bool should_retry(void);

// The next two functions put only the cause in `error`. The caller adds the address.
bool listen_on(const char *address, Listeners *listeners, Error *error);
int connect_to(const char *address, Deadline deadline, Error *error);
void close_listeners(Listeners *listeners);
// Discards unread input and then closes the socket, so that all output is still delivered.
void hang_up(int fd);
// Works like send(2), but never raises SIGPIPE.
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
