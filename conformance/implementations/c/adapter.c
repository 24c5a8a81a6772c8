// The adapter through which the tcpreduce conformance suite calls the transport. It reads one
// request per line from standard input, and writes one reply per line to standard output.

#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "transport.h"

enum { MAX_WORDS = 4, DIGITS_PER_VALUE = 8 };

typedef struct {
    float *values;
    size_t count;
} Array;

typedef struct {
    Transport *transport;
    int timeout_ms;
    Array buffer;
} Adapter;

static _Noreturn void die(const char *cause) {
    fprintf(stderr, "adapter: %s\n", cause);
    exit(EXIT_FAILURE);
}

static Array zeros(size_t count) {
    // Allocate one extra element, because calloc may return NULL for a size of 0.
    Array array = {calloc(count + 1, sizeof(float)), count};
    if (!array.values)
        die("out of memory");
    return array;
}

static uint64_t number(const char *word) {
    return strtoull(word, NULL, 10);
}

static Array parse(const char *word) {
    Array array = zeros(strlen(word) / DIGITS_PER_VALUE);
    for (size_t i = 0; i < array.count; i++) {
        uint32_t bits = 0;
        // Of the hex digits, only the letters have bit 6 set. Their value is their low bits plus 9.
        for (int digit = 0; digit < DIGITS_PER_VALUE; digit++, word++)
            bits = bits << 4 | ((*word & 15) + 9 * (*word >> 6));
        memcpy(&array.values[i], &bits, sizeof bits);
    }
    return array;
}

static void print_values(Array array) {
    char text[1024 * DIGITS_PER_VALUE];
    size_t length = 0;
    fputs(array.count ? " " : " -", stdout);
    for (size_t i = 0; i < array.count; i++) {
        uint32_t bits;
        memcpy(&bits, &array.values[i], sizeof bits);
        for (int shift = 28; shift >= 0; shift -= 4)
            text[length++] = "0123456789abcdef"[bits >> shift & 15];
        if (length == sizeof text || i + 1 == array.count) {
            fwrite(text, 1, length, stdout);
            length = 0;
        }
    }
}

// Prints "@ok" or the error, and returns `ok` so that the caller knows whether to print results.
static bool reply(bool ok, const Error *error) {
    if (ok)
        fputs("@ok", stdout);
    else
        printf("@error %s", error->message);
    return ok;
}

typedef struct {
    Transport *transport;
    Array array;
    bool ok;
    Error error;
} PairEnd;

static void *allreduce_at(void *argument) {
    PairEnd *end = argument;
    end->ok =
        transport_allreduce_sum(end->transport, end->array.values, end->array.count, &end->error);
    return NULL;
}

static void pair(const char *first, const char *second, int timeout_ms) {
    Transport *transports[2];
    Error error;
    if (!transport_loopback_pair(transports, timeout_ms, &error)) {
        reply(false, &error);
        return;
    }
    PairEnd ends[2] = {{.transport = transports[0], .array = parse(first)},
                       {.transport = transports[1], .array = parse(second)}};
    pthread_t worker;
    if (pthread_create(&worker, NULL, allreduce_at, &ends[1]) != 0)
        die("cannot start a thread");
    allreduce_at(&ends[0]);
    pthread_join(worker, NULL);
    bool ok = reply(ends[0].ok && ends[1].ok, ends[0].ok ? &ends[1].error : &ends[0].error);
    for (int i = 0; i < 2; i++) {
        if (ok)
            print_values(ends[i].array);
        free(ends[i].array.values);
        transport_close(ends[i].transport);
    }
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void bench(Transport *transport, size_t count, uint64_t rounds) {
    Error error;
    float *values = zeros(count).values;
    bool ok = transport_allreduce_sum(transport, values, count, &error);
    int64_t start = now_ns();
    for (uint64_t round = 0; ok && round < rounds; round++)
        ok = transport_allreduce_sum(transport, values, count, &error);
    int64_t elapsed = now_ns() - start, sum = 0;
    for (size_t i = 0; i < count; i++)
        values[i] = i % 251 + transport_rank(transport);
    if (reply(ok && transport_allreduce_sum(transport, values, count, &error), &error)) {
        for (size_t i = 0; i < count; i++)
            sum += (int64_t)values[i];
        printf(" %" PRId64 " %" PRId64, elapsed, sum);
    }
    free(values);
}

static bool is(const char *word, const char *name) {
    return strcmp(word, name) == 0;
}

static void serve(Adapter *adapter, const char *request, const char **words) {
    Transport *transport = adapter->transport;
    Error error;
    if (is(request, "hello")) {
        fputs("@ok 1 C port", stdout);
    } else if (is(request, "timeout") && number(words[0]) <= INT_MAX) {
        adapter->timeout_ms = (int)number(words[0]);
        fputs("@ok", stdout);
    } else if (is(request, "coordinator")) {
        adapter->transport =
            transport_coordinator(words[0], number(words[1]), adapter->timeout_ms, &error);
        reply(adapter->transport, &error);
    } else if (is(request, "worker")) {
        adapter->transport = transport_worker(words[0], number(words[1]), number(words[2]),
                                              adapter->timeout_ms, &error);
        reply(adapter->transport, &error);
    } else if (is(request, "info")) {
        printf("@ok %" PRIu32 " %" PRIu32, transport_rank(transport),
               transport_world_size(transport));
    } else if (is(request, "send")) {
        Array sent = parse(words[1]);
        reply(transport_send(transport, number(words[0]), sent.values, sent.count, &error), &error);
        // Overwriting the array exposes a send that still uses it after returning. The writes are
        // volatile, because the compiler would drop a memset just before free.
        for (size_t i = 0; i < sent.count; i++)
            ((volatile float *)sent.values)[i] = -1;
        free(sent.values);
    } else if (is(request, "recv")) {
        Array received;
        received.values = transport_recv(transport, number(words[0]), &received.count, &error);
        if (reply(received.values, &error))
            print_values(received);
        free(received.values);
    } else if (is(request, "allreduce") || is(request, "aggregate")) {
        free(adapter->buffer.values);
        Array buffer = adapter->buffer = parse(words[0]);
        Aggregator aggregator = {transport};
        bool ok = is(request, "allreduce")
                      ? transport_allreduce_sum(transport, buffer.values, buffer.count, &error)
                      : aggregator_aggregate(aggregator, buffer.values, buffer.count, &error);
        if (reply(ok, &error))
            print_values(buffer);
    } else if (is(request, "buffer")) {
        fputs("@ok", stdout);
        print_values(adapter->buffer);
    } else if (is(request, "close")) {
        transport_close(transport);
        adapter->transport = NULL;
        fputs("@ok", stdout);
    } else if (is(request, "pair")) {
        pair(words[0], words[1], adapter->timeout_ms);
    } else if (is(request, "bench")) {
        bench(transport, number(words[0]), number(words[1]));
    } else {
        fputs("@unsupported", stdout);
    }
}

int main(void) {
    static char input_buffer[1 << 16];
    setvbuf(stdin, input_buffer, _IOFBF, sizeof input_buffer);
    Adapter adapter = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        const char *words[MAX_WORDS];
        for (int i = 0; i < MAX_WORDS; i++) {
            const char *word = strtok(i == 0 ? line : NULL, " \n");
            words[i] = word ? word : "";
        }
        serve(&adapter, words[0], words + 1);
        putchar('\n');
        fflush(stdout);
    }
    transport_close(adapter.transport);
    free(adapter.buffer.values);
    free(line);
    return EXIT_SUCCESS;
}
