//! The adapter through which the tcpreduce conformance suite calls the transport. It reads one
//! request per line from standard input, and writes one reply per line to standard output.
//!
//! The transport is in the crate `yscv-model`. Cargo.toml selects its version, or a checkout.

use yscv_model::{loopback_pair, ModelError, TcpAllReduceAggregator, TcpTransport};
