// Helpers for non-blocking sockets, deadlines and error messages.

#include "internal.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define NEVER INT64_MAX

// A close discards at most this much unread input. That is more than a socket's buffer holds, and
// the limit keeps a peer that never stops writing from blocking the close.
enum { MAX_DRAINED_BYTES = 1 << 26 };

bool fail(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

Deadline deadline_after(int timeout_ms) {
    return timeout_ms ? now_ms() + timeout_ms : NEVER;
}

bool wait_for(struct pollfd *watched, size_t count, Deadline deadline) {
    for (int64_t left; (left = deadline - now_ms()) >= 0;) {
        int ready = poll(watched, count, deadline == NEVER ? -1 : (int)left);
        if (ready > 0)
            return true;
        if (ready < 0 && errno != EINTR)
            return false;
    }
    errno = ETIMEDOUT;
    return false;
}

bool should_retry(void) {
    return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
}

ptrdiff_t send_quietly(int fd, const void *bytes, size_t size) {
#ifdef SO_NOSIGPIPE
    return send(fd, bytes, size, 0);
#else
    return send(fd, bytes, size, MSG_NOSIGNAL);
#endif
}

// A close with unread input resets the connection, which drops frames not yet delivered.
void hang_up(int fd) {
    char unread[1 << 14];
    for (size_t drained = 0; drained < MAX_DRAINED_BYTES; drained += sizeof unread)
        if (read(fd, unread, sizeof unread) <= 0)
            break;
    close(fd);
}

static void enable(int fd, int level, int option) {
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

// Closes a socket after a failure, preserves errno, and returns -1.
static int discard(int fd) {
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static int prepared(int fd) {
    if (fd < 0)
        return -1;
    if (fcntl(fd, F_SETFL, O_NONBLOCK) < 0 || fcntl(fd, F_SETFD, FD_CLOEXEC) < 0)
        return discard(fd);
    enable(fd, IPPROTO_TCP, TCP_NODELAY);
#ifdef SO_NOSIGPIPE
    enable(fd, SOL_SOCKET, SO_NOSIGPIPE);
#endif
    return fd;
}

int accept_from(int listener) {
    return prepared(accept(listener, NULL, NULL));
}

int port_of(int listener) {
    struct sockaddr_in bound;
    if (getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) < 0)
        return -1;
    return ntohs(bound.sin_port);
}

static bool resolve(const char *address, struct addrinfo **found, Error *error) {
    char host[256];
    const char *colon = strrchr(address, ':');
    if (!colon || (size_t)(colon - address) >= sizeof host)
        return fail(error, "the address is not HOST:PORT");
    // getaddrinfo would take a larger port modulo 65536.
    const char *port = colon + 1;
    if (!*port || port[strspn(port, "0123456789")] || strtoul(port, NULL, 10) > UINT16_MAX)
        return fail(error, "the port is not a number from 0 to 65535");
    int brackets = address[0] == '[' && colon[-1] == ']';
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets, address + brackets);
    int status = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, found);
    return status == 0 || fail(error, "%s", gai_strerror(status));
}

static bool is_repeat(const struct addrinfo *first, const struct addrinfo *entry) {
    for (; first != entry; first = first->ai_next)
        if (first->ai_addrlen == entry->ai_addrlen &&
            memcmp(first->ai_addr, entry->ai_addr, entry->ai_addrlen) == 0)
            return true;
    return false;
}

static int listen_at(const struct addrinfo *entry) {
    int fd = prepared(socket(entry->ai_family, SOCK_STREAM, 0));
    if (fd < 0)
        return -1;
    enable(fd, SOL_SOCKET, SO_REUSEADDR);
    if (bind(fd, entry->ai_addr, entry->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        return discard(fd);
    return fd;
}

// Binds every address of the host, since a worker may pick any of them.
bool listen_on(const char *address, Listeners *listeners, Error *error) {
    struct addrinfo *found;
    listeners->count = 0;
    if (!resolve(address, &found, error))
        return false;
    int cause = 0;
    for (struct addrinfo *at = found; at && listeners->count < MAX_LISTENERS; at = at->ai_next) {
        if (is_repeat(found, at))
            continue;
        int fd = listen_at(at);
        if (fd >= 0) {
            listeners->fds[listeners->count++] = fd;
        } else if ((cause = errno) == EADDRINUSE) {
            close_listeners(listeners);
            break;
        }
    }
    freeaddrinfo(found);
    // Ignore other errors if any address works: localhost may resolve to ::1 while IPv6 is off.
    return listeners->count > 0 || fail(error, "%s", strerror(cause));
}

void close_listeners(Listeners *listeners) {
    while (listeners->count > 0)
        close(listeners->fds[--listeners->count]);
}

static int connect_at(const struct addrinfo *entry, Deadline deadline) {
    int fd = prepared(socket(entry->ai_family, SOCK_STREAM, 0));
    if (fd < 0)
        return -1;
    if (connect(fd, entry->ai_addr, entry->ai_addrlen) < 0 && errno != EINPROGRESS)
        return discard(fd);
    int cause;
    if (!wait_for(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, deadline) ||
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause}) < 0)
        return discard(fd);
    errno = cause;
    return cause ? discard(fd) : fd;
}

int connect_to(const char *address, Deadline deadline, Error *error) {
    struct addrinfo *found;
    if (!resolve(address, &found, error))
        return -1;
    int fd = -1;
    for (struct addrinfo *at = found; at && fd < 0; at = at->ai_next)
        fd = connect_at(at, deadline);
    if (fd < 0)
        fail(error, "%s", strerror(errno));
    freeaddrinfo(found);
    return fd;
}
