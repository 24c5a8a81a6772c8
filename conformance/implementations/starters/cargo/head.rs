//! A tcpreduce adapter: one request a line on standard input, one reply a line on standard output.
//!
//! It calls the crate `yscv-model`. Cargo.toml chooses a published version of that, or a checkout.

use yscv_model::{loopback_pair, ModelError, TcpAllReduceAggregator, TcpTransport};
