// A float32 all-reduce over TCP.
//
// A function that fails returns false or NULL, and says why in `error`. A transport serves one call
// at a time. After any failure but a bad argument, it closes its connections. That tells the peers
// of the failure, and keeps stale frames out of later rounds.

#ifndef TRANSPORT_H
#define TRANSPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Transport Transport;

typedef struct {
    char message[512];
} Error;

// `timeout_ms` limits the join and each later call. 0 means no limit.
Transport *transport_coordinator(const char *address, uint64_t world_size, int timeout_ms,
                                 Error *error);
Transport *transport_worker(const char *address, uint64_t rank, uint64_t world_size, int timeout_ms,
                            Error *error);
// Makes a coordinator in ends[0] and a worker in ends[1], connected to each other.
bool transport_loopback_pair(Transport *ends[2], int timeout_ms, Error *error);
// Closes and frees the transport, which may be NULL.
void transport_close(Transport *transport);

uint32_t transport_rank(const Transport *transport);
uint32_t transport_world_size(const Transport *transport);

bool transport_send(Transport *transport, uint64_t peer, const float *values, size_t count,
                    Error *error);
// The caller frees the result.
float *transport_recv(Transport *transport, uint64_t peer, size_t *count, Error *error);
// Replaces `buffer` with its sum over all ranks. A failure leaves it unchanged.
bool transport_allreduce_sum(Transport *transport, float *buffer, size_t count, Error *error);

// Wraps a transport for training code, which needs only the all-reduce.
typedef struct {
    Transport *transport;
} Aggregator;

bool aggregator_aggregate(Aggregator aggregator, float *gradients, size_t count, Error *error);

#endif
