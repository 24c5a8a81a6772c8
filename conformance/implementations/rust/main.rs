//! The adapter through which the tcpreduce conformance suite calls the transport. It reads one
//! request per line from standard input, and writes one reply per line to standard output.
//!
//! The transport is `tcp_transport.rs` in this folder. It must have the same interface as the
//! module of that name in the crate `yscv-model`.

#[allow(dead_code)]
mod tcp_transport;

use tcp_transport::{loopback_pair, TcpAllReduceAggregator, TcpTransport};

/// Stands in for the error type of `yscv-model`, the only item that the transport imports from it.
#[derive(Debug)]
pub enum ModelError {
    TransportError(String),
}

impl std::fmt::Display for ModelError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let ModelError::TransportError(message) = self;
        out.write_str(message)
    }
}

// The code below is the same whether the transport is a local file or a crate.

use std::io::{self, BufRead, Write};
use std::thread;
use std::time::{Duration, Instant};

enum Failure {
    Error(String),
    Unsupported,
}

impl From<ModelError> for Failure {
    fn from(error: ModelError) -> Self {
        Failure::Error(error.to_string())
    }
}

/// Provides a fallback `set_timeout` for a transport without deadlines, such as `yscv-model`'s.
/// If the transport defines its own `TcpTransport::set_timeout`, Rust calls that instead.
#[allow(dead_code)]
trait WithoutDeadlines {
    fn set_timeout(_: Duration) -> Result<(), Failure> {
        Err(Failure::Unsupported)
    }
}

impl WithoutDeadlines for TcpTransport {}

/// The adapter holds a transport or an aggregator, because the aggregator consumes the transport.
enum Held {
    Nothing,
    Transport(TcpTransport),
    Aggregator(TcpAllReduceAggregator),
}

struct Adapter {
    held: Held,
    buffer: Vec<f32>,
}

impl Adapter {
    fn serve(&mut self, request: &[&str]) -> Result<String, Failure> {
        match *request {
            ["hello", _] => return Ok("1 tcp_transport.rs".into()),
            ["timeout", milliseconds] => {
                TcpTransport::set_timeout(Duration::from_millis(number(milliseconds)? as u64))?;
            }
            ["coordinator", address, size] => {
                self.held = Held::Transport(TcpTransport::coordinator(address, number(size)?)?);
            }
            ["worker", address, rank, _] => {
                self.held = Held::Transport(TcpTransport::worker(address, number(rank)?)?);
            }
            ["info"] => {
                let transport = self.transport()?;
                return Ok(format!("{} {}", transport.rank(), transport.world_size()));
            }
            ["send", peer, word] => self.transport()?.send(number(peer)?, &parse(word))?,
            ["recv", peer] => return Ok(spell(&self.transport()?.recv(number(peer)?)?)),
            ["allreduce", word] => return self.allreduce(word),
            ["aggregate", word] => {
                self.held = match std::mem::replace(&mut self.held, Held::Nothing) {
                    Held::Transport(transport) => {
                        Held::Aggregator(TcpAllReduceAggregator::new(transport))
                    }
                    other => other,
                };
                return self.allreduce(word);
            }
            ["buffer"] => return Ok(spell(&self.buffer)),
            ["close"] => self.held = Held::Nothing,
            ["pair", first, second] => return pair(parse(first), parse(second)),
            ["bench", count, rounds] => {
                return bench(self.transport()?, number(count)?, number(rounds)?);
            }
            _ => return Err(Failure::Unsupported),
        }
        Ok(String::new())
    }

    fn transport(&self) -> Result<&TcpTransport, Failure> {
        match &self.held {
            Held::Transport(transport) => Ok(transport),
            _ => Err(Failure::Unsupported),
        }
    }

    fn allreduce(&mut self, word: &str) -> Result<String, Failure> {
        self.buffer = parse(word);
        match &self.held {
            Held::Transport(transport) => transport.allreduce_sum(&mut self.buffer)?,
            Held::Aggregator(aggregator) => aggregator.allreduce_sum(&mut self.buffer)?,
            Held::Nothing => return Err(Failure::Unsupported),
        }
        Ok(spell(&self.buffer))
    }
}

fn pair(mut first: Vec<f32>, mut second: Vec<f32>) -> Result<String, Failure> {
    let (coordinator, worker) = loopback_pair()?;
    let working = thread::spawn(move || worker.allreduce_sum(&mut second).map(|()| second));
    coordinator.allreduce_sum(&mut first)?;
    let second = working.join().expect("the worker's thread panicked")?;
    Ok(format!("{} {}", spell(&first), spell(&second)))
}

fn bench(transport: &TcpTransport, count: usize, rounds: usize) -> Result<String, Failure> {
    let mut data = vec![0.0; count];
    transport.allreduce_sum(&mut data)?;
    let start = Instant::now();
    for _ in 0..rounds {
        transport.allreduce_sum(&mut data)?;
    }
    let nanoseconds = start.elapsed().as_nanos();
    for (index, element) in data.iter_mut().enumerate() {
        *element = (index % 251 + transport.rank()) as f32;
    }
    transport.allreduce_sum(&mut data)?;
    let sum: i64 = data.iter().map(|&element| element as i64).sum();
    Ok(format!("{nanoseconds} {sum}"))
}

fn number(word: &str) -> Result<usize, Failure> {
    word.parse().map_err(|_| Failure::Unsupported)
}

fn parse(word: &str) -> Vec<f32> {
    (0..word.len() / 8)
        .map(|index| u32::from_str_radix(&word[8 * index..8 * index + 8], 16))
        .map(|bits| f32::from_bits(bits.expect("values are hex digits")))
        .collect()
}

fn spell(values: &[f32]) -> String {
    if values.is_empty() {
        return "-".into();
    }
    let mut word = String::with_capacity(8 * values.len());
    for bits in values.iter().map(|value| value.to_bits()) {
        for shift in (0..32).step_by(4).rev() {
            word.push(b"0123456789abcdef"[(bits >> shift & 15) as usize] as char);
        }
    }
    word
}

fn main() -> io::Result<()> {
    let mut adapter = Adapter {
        held: Held::Nothing,
        buffer: Vec::new(),
    };
    let mut replies = io::stdout().lock();
    for line in io::stdin().lock().lines() {
        let line = line?;
        match adapter.serve(&line.split(' ').collect::<Vec<_>>()) {
            Ok(results) if results.is_empty() => writeln!(replies, "@ok")?,
            Ok(results) => writeln!(replies, "@ok {results}")?,
            Err(Failure::Error(message)) => writeln!(replies, "@error {message}")?,
            Err(Failure::Unsupported) => writeln!(replies, "@unsupported")?,
        }
        replies.flush()?;
    }
    Ok(())
}
