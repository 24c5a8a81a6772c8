// A float32 all-reduce over TCP.
//
// A function that fails returns false or NULL, and says why in `error`. A transport serves one call
// at a time, and closes its connections at any failure but a bad argument: that tells the other
// ranks, and keeps stale frames out of later rounds.

#ifndef TRANSPORT_H
#define TRANSPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Transport Transport;

typedef struct {
    char message[512];
} Error;

// `timeout_ms` covers the join and then each call; 0 waits for ever.
Transport *transport_coordinator(const char *address, uint64_t world_size, int timeout_ms,
                                 Error *error);
Transport *transport_worker(const char *address, uint64_t rank, uint64_t world_size, int timeout_ms,
                            Error *error);
// Makes both ends of a world of 2, the coordinator first.
bool transport_loopback_pair(Transport *ends[2], int timeout_ms, Error *error);
// Closes and frees the transport, which may be NULL.
void transport_close(Transport *transport);

uint32_t transport_rank(const Transport *transport);
uint32_t transport_world_size(const Transport *transport);

bool transport_send(Transport *transport, uint64_t peer, const float *values, size_t count,
                    Error *error);
// The caller frees the result.
float *transport_recv(Transport *transport, uint64_t peer, size_t *count, Error *error);
// Replaces `buffer` with the sum of every rank's. A failure leaves it unchanged.
bool transport_allreduce_sum(Transport *transport, float *buffer, size_t count, Error *error);

// Gives training code the all-reduce alone.
typedef struct {
    Transport *transport;
} Aggregator;

bool aggregator_aggregate(Aggregator aggregator, float *gradients, size_t count, Error *error);

#endif
